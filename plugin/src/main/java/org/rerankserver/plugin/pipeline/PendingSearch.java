package org.rerankserver.plugin.pipeline;

import java.util.Arrays;
import java.util.List;
import org.opensearch.search.SearchHit;
import org.opensearch.search.pipeline.PipelineProcessingContext;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.plugin.features.Candidates;
import org.rerankserver.plugin.features.FeaturePlan;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;
import org.rerankserver.plugin.search.RerankParams;

/** What the request processor did to a search, for the response processor to finish. */
sealed interface PendingSearch {
    String KEY = "grpc_rerank.pending";

    /** Returns null for a search that did not ask to be reranked. */
    static PendingSearch of(PipelineProcessingContext context) {
        return (PendingSearch) context.getAttribute(KEY);
    }

    /** Returns the search without its candidates. */
    static RerankRequest.Builder describe(RerankParams params, int from) {
        return RerankRequest.newBuilder()
                .setQuery(params.query())
                .setQueryId(params.queryId())
                .setUserId(params.userId())
                .putAllContext(params.context())
                .setTimeMs(params.timeMs())
                .setModel(params.choice().model())
                .setArm(params.choice().arm())
                .putAllWeights(params.choice().weights())
                .setOffset(from);
    }

    /** Left as it is, being of a kind that cannot be reranked. */
    record Skipped(RerankParams params, Reason reason) implements PendingSearch {}

    /** Left as it is, because a feature query could not be built. */
    record Failed(RerankParams params, int from, RerankFailure failure) implements PendingSearch {}

    /** Widened to the window. {@code from} and {@code size} are the caller's, and {@code majors} the cluster's. */
    record Widened(
            RerankParams params,
            FeaturePlan plan,
            List<Integer> majors,
            int window,
            int from,
            int size,
            boolean explain)
            implements PendingSearch {

        /** Serving sends this and training logs it, so their features cannot differ. */
        RerankRequest toRequest(SearchHit[] hits) {
            RerankRequest.Builder request =
                    describe(params, from).setSize(size).setExplain(explain).addAllOpensearchMajors(majors);
            Candidates.addTo(request, plan, Arrays.asList(hits).subList(0, Math.min(window, hits.length)));
            return request.build();
        }
    }
}
