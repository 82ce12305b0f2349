package org.rerankserver.plugin.search;

import java.io.IOException;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.TreeMap;
import java.util.UUID;
import org.opensearch.core.common.ParsingException;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.core.xcontent.XContentParser;
import org.opensearch.core.xcontent.XContentParser.Token;
import org.opensearch.search.SearchExtBuilder;

/** A search's {@code ext.grpc_rerank}, with the clock filled in. An absent text is empty. */
public final class RerankParams extends SearchExtBuilder {
    public static final String NAME = "grpc_rerank";

    /** What a search asks for in place of the server's own choice. */
    public record Choice(String model, String arm, Map<String, Double> weights) {
        public static final Choice NONE = new Choice("", "", Map.of());
    }

    private final String query;
    private final String userId;
    private final Map<String, String> context;
    private final String queryId;
    private final Choice choice;
    private final long timeMs;

    public RerankParams(
            String query, String userId, Map<String, String> context, String queryId, Choice choice, long timeMs) {
        this.query = query;
        this.userId = userId;
        this.context = context;
        this.queryId = queryId;
        this.choice = choice;
        this.timeMs = timeMs;
    }

    public RerankParams(StreamInput in) throws IOException {
        this(
                in.readString(),
                in.readString(),
                in.readMap(StreamInput::readString, StreamInput::readString),
                in.readString(),
                new Choice(
                        in.readString(), in.readString(), in.readMap(StreamInput::readString, StreamInput::readDouble)),
                in.readLong());
    }

    public static RerankParams parse(XContentParser parser) throws IOException {
        expect(parser.currentToken() == Token.START_OBJECT, parser, "", "an object");
        String query = null;
        String userId = "";
        String queryId = "";
        String model = "";
        String arm = "";
        Map<String, Double> weights = Map.of();
        Map<String, String> context = Map.of();
        long timeMs = System.currentTimeMillis();
        while (parser.nextToken() != Token.END_OBJECT) {
            String key = parser.currentName();
            boolean absent = parser.nextToken() == Token.VALUE_NULL;
            switch (key) {
                case "query" -> query = absent ? null : text(parser, key);
                case "user_id" -> userId = absent ? "" : text(parser, key);
                case "query_id" -> queryId = absent ? "" : text(parser, key);
                case "model" -> model = absent ? "" : text(parser, key);
                case "arm" -> arm = absent ? "" : text(parser, key);
                case "weights" -> weights = absent ? Map.of() : weights(parser);
                case "context" -> context = absent ? Map.of() : context(parser);
                case "time_ms" -> timeMs = absent ? timeMs : time(parser);
                default ->
                    throw error(
                            parser,
                            " has no key [" + key
                                    + "]. Its keys: query, user_id, context, query_id, model, arm, weights, time_ms");
            }
        }
        if (query == null) {
            throw error(parser, " needs [query], the text that the user typed. It may be empty");
        }
        return new RerankParams(query, userId, context, queryId, new Choice(model, arm, weights), timeMs);
    }

    /** Takes the ids that are absent from UBI, whose events will carry them. Failing that, makes up a query id. */
    public RerankParams withIds(UbiParams ubi) {
        String given = queryId.isEmpty() ? ubi.queryId() : queryId;
        String id = given.isEmpty() ? UUID.randomUUID().toString() : given;
        return new RerankParams(query, userId.isEmpty() ? ubi.clientId() : userId, context, id, choice, timeMs);
    }

    private static Map<String, Double> weights(XContentParser parser) throws IOException {
        expect(parser.currentToken() == Token.START_OBJECT, parser, ".weights", "an object");
        Map<String, Double> weights = new TreeMap<>();
        while (parser.nextToken() != Token.END_OBJECT) {
            String key = parser.currentName();
            expect(parser.nextToken() == Token.VALUE_NUMBER, parser, ".weights." + key, "a number");
            weights.put(key, parser.doubleValue());
        }
        return weights;
    }

    private static String text(XContentParser parser, String key) throws IOException {
        Token token = parser.currentToken();
        expect(token == Token.VALUE_STRING || token == Token.VALUE_NUMBER, parser, "." + key, "a string");
        return parser.text();
    }

    private static long time(XContentParser parser) throws IOException {
        boolean whole = parser.currentToken() == Token.VALUE_NUMBER
                && (parser.numberType() == XContentParser.NumberType.INT
                        || parser.numberType() == XContentParser.NumberType.LONG);
        expect(whole, parser, ".time_ms", "a whole number of milliseconds since 1970");
        return parser.longValue();
    }

    private static Map<String, String> context(XContentParser parser) throws IOException {
        expect(parser.currentToken() == Token.START_OBJECT, parser, ".context", "an object");
        Map<String, String> context = new TreeMap<>();
        while (parser.nextToken() != Token.END_OBJECT) {
            String key = parser.currentName();
            if (parser.nextToken() != Token.VALUE_NULL) {
                expect(parser.currentToken().isValue(), parser, ".context." + key, "a string, a number or a boolean");
                context.put(key, parser.text());
            }
        }
        return context;
    }

    private static void expect(boolean met, XContentParser parser, String path, String what) {
        if (!met) {
            throw error(parser, path + " must be " + what);
        }
    }

    private static ParsingException error(XContentParser parser, String rest) {
        return new ParsingException(parser.getTokenLocation(), "{}", "ext." + NAME + rest + ".");
    }

    public String query() {
        return query;
    }

    public String userId() {
        return userId;
    }

    public Map<String, String> context() {
        return context;
    }

    public String queryId() {
        return queryId;
    }

    public Choice choice() {
        return choice;
    }

    public long timeMs() {
        return timeMs;
    }

    @Override
    public String getWriteableName() {
        return NAME;
    }

    @Override
    public void writeTo(StreamOutput out) throws IOException {
        out.writeString(query);
        out.writeString(userId);
        out.writeMap(context, StreamOutput::writeString, StreamOutput::writeString);
        out.writeString(queryId);
        out.writeString(choice.model());
        out.writeString(choice.arm());
        out.writeMap(choice.weights(), StreamOutput::writeString, StreamOutput::writeDouble);
        out.writeLong(timeMs);
    }

    @Override
    public XContentBuilder toXContent(XContentBuilder builder, Params params) throws IOException {
        return builder.startObject(NAME)
                .field("query", query)
                .field("user_id", userId)
                .field("context", context)
                .field("query_id", queryId)
                .field("model", choice.model())
                .field("arm", choice.arm())
                .field("weights", choice.weights())
                .field("time_ms", timeMs)
                .endObject();
    }

    private List<Object> values() {
        return List.of(query, userId, context, queryId, choice, timeMs);
    }

    @Override
    public boolean equals(Object other) {
        return other instanceof RerankParams that && values().equals(that.values());
    }

    @Override
    public int hashCode() {
        return Objects.hashCode(values());
    }
}
