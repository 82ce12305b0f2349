package org.rerankserver.plugin.search;

import java.io.IOException;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.search.SearchExtBuilder;
import org.rerankserver.api.v1.RerankResponse;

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

    public static RerankReport reranked(String queryId, RerankResponse reply, float scoreOffset) {
        Map<String, Object> entries = new TreeMap<>();
        entries.put("reranked", true);
        entries.put("query_id", queryId);
        entries.put("arm", reply.getArm());
        entries.put("model", reply.getModel());
        entries.put("model_version", reply.getModelVersion());
        entries.put("score_offset", scoreOffset);
        if (reply.getWeightsCount() > 0) {
            entries.put("weights", new TreeMap<>(reply.getWeightsMap()));
        }
        if (reply.getNotesCount() > 0) {
            entries.put("notes", List.copyOf(reply.getNotesList()));
        }
        return new RerankReport(entries);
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
