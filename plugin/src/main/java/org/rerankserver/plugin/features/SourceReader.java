package org.rerankserver.plugin.features;

import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Function;
import org.opensearch.common.xcontent.XContentHelper;
import org.opensearch.core.common.bytes.BytesReference;
import org.opensearch.core.xcontent.DeprecationHandler;
import org.opensearch.core.xcontent.NamedXContentRegistry;
import org.opensearch.core.xcontent.XContentParser;
import org.opensearch.core.xcontent.XContentParser.Token;
import org.opensearch.index.mapper.MappedFieldType;

/** Reads fields from {@code _source} in one streaming pass, skipping whatever leads to none of them. */
final class SourceReader {
    /** A place in the document. Keys may hold dots, so "a.b" leads where "a" and then "b" do. */
    private static final class Place {
        final Map<String, Place> byKey = new HashMap<>();
        final List<FieldValues> readers = new ArrayList<>();
    }

    private final Place root = new Place();
    private final List<FieldValues> fields = new ArrayList<>();

    /**
     * @param mappings gives a path's mapping, through any alias, or null
     * @param sourcePaths gives the paths that feed a mapped field, such as a multi-field's parent
     */
    SourceReader(
            List<FieldSpec> specs,
            Function<String, MappedFieldType> mappings,
            Function<String, Set<String>> sourcePaths) {
        for (FieldSpec spec : specs) {
            MappedFieldType mapping = mappings.apply(spec.path());
            // The path itself stays, since a key inside a flat_object would resolve to the whole object.
            Set<String> paths = new HashSet<>(List.of(spec.path()));
            if (mapping != null) {
                paths.addAll(sourcePaths.apply(mapping.name()));
            }
            FieldValues values = new FieldValues(spec.kind(), mapping);
            fields.add(values);
            paths.forEach(path -> place(path).readers.add(values));
        }
    }

    private Place place(String path) {
        String[] keys = path.split("\\.", -1);
        Place[] trail = new Place[keys.length + 1];
        trail[0] = root;
        for (int end = 0; end < keys.length; end++) {
            trail[end + 1] = trail[end].byKey.computeIfAbsent(keys[end], key -> new Place());
            String dotted = keys[end];
            for (int start = end - 1; start >= 0; start--) {
                dotted = keys[start] + "." + dotted;
                trail[start].byKey.put(dotted, trail[end + 1]);
            }
        }
        return trail[keys.length];
    }

    /** Appends each field's count and values to {@code row}. */
    @SuppressWarnings("deprecation") // a stored source does not say whether it is JSON, SMILE or CBOR
    void read(BytesReference source, Packer row) throws IOException {
        if (fields.isEmpty()) {
            return;
        }
        fields.forEach(FieldValues::clear);
        try (XContentParser parser = XContentHelper.createParser(
                NamedXContentRegistry.EMPTY, DeprecationHandler.IGNORE_DEPRECATIONS, source)) {
            parser.nextToken();
            visit(parser, root);
        }
        for (FieldValues field : fields) {
            field.writeTo(row);
        }
    }

    private static void visit(XContentParser parser, Place place) throws IOException {
        switch (parser.currentToken()) {
            case START_OBJECT -> {
                while (parser.nextToken() == Token.FIELD_NAME) {
                    Place child = place.byKey.get(parser.currentName());
                    parser.nextToken();
                    if (child == null) {
                        parser.skipChildren();
                    } else {
                        visit(parser, child);
                    }
                }
            }
            case START_ARRAY -> {
                while (parser.nextToken() != Token.END_ARRAY) {
                    visit(parser, place);
                }
            }
            case VALUE_STRING, VALUE_NUMBER, VALUE_BOOLEAN -> {
                for (FieldValues reader : place.readers) {
                    reader.add(parser);
                }
            }
            default -> {}
        }
    }
}
