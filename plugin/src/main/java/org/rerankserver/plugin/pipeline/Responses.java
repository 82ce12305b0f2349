package org.rerankserver.plugin.pipeline;

import java.util.ArrayList;
import java.util.List;
import java.util.function.IntUnaryOperator;
import org.opensearch.action.search.SearchResponse;
import org.opensearch.search.SearchExtBuilder;
import org.opensearch.search.SearchHit;
import org.opensearch.search.SearchHits;
import org.opensearch.search.aggregations.InternalAggregations;
import org.opensearch.search.internal.InternalSearchResponse;
import org.opensearch.search.profile.SearchProfileShardResults;
import org.rerankserver.plugin.features.FeatureFetchPhase;
import org.rerankserver.plugin.search.RerankReport;

/** Rebuilds the parts of a search response, which are immutable. */
final class Responses {
    private Responses() {}

    /** Cuts the caller's page from the widened hits, and strips the private field. */
    static SearchHits page(SearchHits hits, int from, int size, IntUnaryOperator positionAtRank, float maxScore) {
        SearchHit[] page = new SearchHit[Math.clamp(hits.getHits().length - from, 0, size)];
        Object[] collapseValues = hits.getCollapseValues() == null ? null : new Object[page.length];
        for (int i = 0; i < page.length; i++) {
            int position = positionAtRank.applyAsInt(from + i);
            page[i] = hits.getAt(position);
            if (page[i].field(FeatureFetchPhase.FIELD) != null) {
                page[i].removeDocumentField(FeatureFetchPhase.FIELD);
            }
            if (collapseValues != null) {
                collapseValues[i] = hits.getCollapseValues()[position];
            }
        }
        return new SearchHits(
                page, hits.getTotalHits(), maxScore, hits.getSortFields(), hits.getCollapseField(), collapseValues);
    }

    /** Returns the response with other hits and our report, and all else as it was. */
    static SearchResponse with(SearchResponse response, SearchHits hits, RerankReport report, long addedMs) {
        List<SearchExtBuilder> exts =
                new ArrayList<>(response.getInternalResponse().getSearchExtBuilders());
        exts.add(report);
        var profile = response.getProfileResults();
        // Unlike its base class, this one can be sent to another node.
        var sections = new InternalSearchResponse(
                hits,
                (InternalAggregations) response.getAggregations(),
                response.getSuggest(),
                profile.isEmpty() ? null : new SearchProfileShardResults(profile),
                response.isTimedOut(),
                response.isTerminatedEarly(),
                response.getNumReducePhases(),
                exts,
                new ArrayList<>(response.getInternalResponse().getProcessorResult()));
        return new SearchResponse(
                sections,
                response.getScrollId(),
                response.getTotalShards(),
                response.getSuccessfulShards(),
                response.getSkippedShards(),
                response.getTook().millis() + addedMs,
                response.getPhaseTook(),
                response.getShardFailures(),
                response.getClusters(),
                response.pointInTimeId());
    }
}
