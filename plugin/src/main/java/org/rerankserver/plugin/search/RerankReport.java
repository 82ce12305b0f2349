package org.rerankserver.plugin.search;

import java.io.IOException;
import java.util.Base64;
import java.util.Map;
import java.util.TreeMap;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.search.SearchExtBuilder;

/** A response's {@code ext.grpc_rerank}. */
public final class RerankReport extends SearchExtBuilder {
    public static final String NAME = "grpc_rerank_report";

    private final Map<String, Object> entries;

    private RerankReport(Map<String, Object> entries) {
        this.entries = new TreeMap<>(entries);
    }

    public RerankReport(StreamInput in) throws IOException {
        this(in.readMap());
    }

    public static RerankReport reranked(
            String queryId, String arm, String model, String modelVersion, float scoreOffset) {
        return new RerankReport(Map.of(
                "reranked",
                true,
                "query_id",
                queryId,
                "arm",
                arm,
                "model",
                model,
                "model_version",
                modelVersion,
                "score_offset",
                scoreOffset));
    }

    public static RerankReport notReranked(String queryId, Reason reason) {
        return new RerankReport(Map.of("reranked", false, "query_id", queryId, "reason", reason.toString()));
    }

    public static RerankReport logged(byte[] request) {
        return new RerankReport(Map.of("request", Base64.getEncoder().encodeToString(request)));
    }

    @Override
    public String getWriteableName() {
        return NAME;
    }

    @Override
    public void writeTo(StreamOutput out) throws IOException {
        out.writeMap(entries);
    }

    @Override
    public XContentBuilder toXContent(XContentBuilder builder, Params params) throws IOException {
        return builder.field(RerankParams.NAME, entries);
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof RerankReport that && entries.equals(that.entries);
    }

    @Override
    public int hashCode() {
        return entries.hashCode();
    }
}
