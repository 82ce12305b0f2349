package org.rerankserver.plugin.search;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import org.opensearch.common.io.stream.BytesStreamOutput;
import org.opensearch.common.xcontent.XContentFactory;
import org.opensearch.common.xcontent.XContentHelper;
import org.opensearch.core.common.bytes.BytesReference;
import org.opensearch.core.xcontent.ToXContent;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.search.SearchExtBuilder;

/** The ids in a search's {@code ext.ubi}, or empty texts. Its class is another plugin's, so it is read as JSON. */
public record UbiParams(String queryId, String clientId) {
    private static final String NAME = "ubi";

    public static UbiParams in(List<SearchExtBuilder> exts) {
        for (SearchExtBuilder ext : exts) {
            if (NAME.equals(ext.getWriteableName())) {
                Map<?, ?> fields = fieldsOf(ext);
                return new UbiParams(
                        Objects.toString(fields.get("query_id"), ""), Objects.toString(fields.get("client_id"), ""));
            }
        }
        return new UbiParams("", "");
    }

    private static Map<?, ?> fieldsOf(SearchExtBuilder ext) {
        try (var unread = new BytesStreamOutput();
                XContentBuilder json = XContentFactory.jsonBuilder()) {
            // UBI makes up a missing query id when it is first serialized, and keeps it from then on.
            ext.writeTo(unread);
            ext.toXContent(json.startObject(), ToXContent.EMPTY_PARAMS).endObject();
            Map<String, Object> fields = XContentHelper.convertToMap(
                            BytesReference.bytes(json), false, json.contentType())
                    .v2();
            return fields.get(NAME) instanceof Map<?, ?> inner ? inner : fields;
        } catch (IOException e) {
            throw new UncheckedIOException(e);
        }
    }
}
