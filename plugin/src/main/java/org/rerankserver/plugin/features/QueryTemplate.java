package org.rerankserver.plugin.features;

import java.io.IOException;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.UnaryOperator;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.opensearch.common.xcontent.XContentFactory;
import org.opensearch.core.common.bytes.BytesReference;
import org.opensearch.core.xcontent.XContentBuilder;
import org.rerankserver.plugin.search.RerankParams;

/**
 * JSON with placeholders in its string values.
 *
 * <p>Values go in after the template has been taken apart and are never scanned, so a searcher's text can add neither
 * structure nor placeholders.
 */
final class QueryTemplate {
    static final String CONTEXT = "context.";

    private static final Pattern PLACEHOLDER = Pattern.compile("\\{\\{(.*?)}}", Pattern.DOTALL);
    private static final Pattern KNOWN = Pattern.compile("query|user_id|now|context\\.[^{}\\s]+");

    private interface Node {
        void write(XContentBuilder json, UnaryOperator<String> values) throws IOException;
    }

    private final Set<String> placeholders = new LinkedHashSet<>();
    private final Node root;

    QueryTemplate(Map<String, Object> template) {
        root = compile(template);
    }

    Set<String> placeholders() {
        return placeholders;
    }

    /** Returns a placeholder's text in one search, or null if the search lacks it. */
    static String valueOf(String placeholder, RerankParams params) {
        return switch (placeholder) {
            case "query" -> params.query();
            case "now" -> Long.toString(params.timeMs());
            case "user_id" -> params.userId().isEmpty() ? null : params.userId();
            default -> params.context().get(placeholder.substring(CONTEXT.length()));
        };
    }

    BytesReference render(UnaryOperator<String> values) throws IOException {
        XContentBuilder json = XContentFactory.jsonBuilder();
        root.write(json, values);
        return BytesReference.bytes(json);
    }

    private Node compile(Object value) {
        return switch (value) {
            case Map<?, ?> object -> compileObject(object);
            case List<?> array -> compileArray(array);
            case String text when text.contains("{{") -> compileText(text);
            case null, default -> (json, values) -> json.value(value);
        };
    }

    private Node compileObject(Map<?, ?> object) {
        Map<String, Node> members = new LinkedHashMap<>();
        object.forEach((key, value) -> members.put(key.toString(), compile(value)));
        for (String key : members.keySet()) {
            if (key.contains("{{") && PLACEHOLDER.matcher(key).find()) {
                throw new IllegalArgumentException("the key [" + key + "] holds a placeholder; only values may");
            }
        }
        return (json, values) -> {
            json.startObject();
            for (Map.Entry<String, Node> member : members.entrySet()) {
                member.getValue().write(json.field(member.getKey()), values);
            }
            json.endObject();
        };
    }

    private Node compileArray(List<?> array) {
        List<Node> items = array.stream().map(this::compile).toList();
        return (json, values) -> {
            json.startArray();
            for (Node item : items) {
                item.write(json, values);
            }
            json.endArray();
        };
    }

    private Node compileText(String text) {
        List<String> literals = new ArrayList<>();
        List<String> names = new ArrayList<>();
        int end = 0;
        for (Matcher match = PLACEHOLDER.matcher(text); match.find(); end = match.end()) {
            String name = match.group(1).strip();
            if (!KNOWN.matcher(name).matches()) {
                throw new IllegalArgumentException("unknown placeholder " + match.group()
                        + ". Choose from: {{query}}, {{user_id}}, {{now}}, {{context.KEY}}");
            }
            literals.add(text.substring(end, match.start()));
            names.add(name);
        }
        placeholders.addAll(names);
        String tail = text.substring(end);
        return (json, values) -> {
            StringBuilder filled = new StringBuilder();
            for (int i = 0; i < names.size(); i++) {
                filled.append(literals.get(i)).append(values.apply(names.get(i)));
            }
            json.value(filled.append(tail).toString());
        };
    }
}
