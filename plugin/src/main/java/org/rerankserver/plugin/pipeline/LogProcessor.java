package org.rerankserver.plugin.pipeline;

import org.opensearch.OpenSearchStatusException;
import org.opensearch.action.search.SearchRequest;
import org.opensearch.action.search.SearchResponse;
import org.opensearch.core.rest.RestStatus;
import org.opensearch.search.SearchHit;
import org.opensearch.search.SearchHits;
import org.opensearch.search.pipeline.PipelineProcessingContext;
import org.opensearch.search.pipeline.StatefulSearchResponseProcessor;
import org.rerankserver.plugin.search.RerankFailure;
import org.rerankserver.plugin.search.RerankReport;

/** The response processor for training: returns the request that serving would send, whole or not at all. */
final class LogProcessor extends PairedProcessor implements StatefulSearchResponseProcessor {
    LogProcessor(String tag, String description) {
        super(tag, description);
    }

    @Override
    public SearchResponse processResponse(
            SearchRequest request, SearchResponse response, PipelineProcessingContext context) {
        return switch (PendingSearch.of(context)) {
            case null -> response;
            case PendingSearch.Skipped skipped -> throw new RerankFailure(skipped.reason(), null);
            case PendingSearch.Failed failed -> throw failed.failure();
            case PendingSearch.Widened search -> logged(search, response);
        };
    }

    private static SearchResponse logged(PendingSearch.Widened search, SearchResponse response) {
        requireAllShards(response);
        if (search.majors().size() > 1) {
            throw new IllegalArgumentException("grpc_rerank: the cluster mixes OpenSearch " + search.majors()
                    + ", whose scores differ. Log features once its upgrade is done.");
        }
        byte[] request = search.toRequest(response.getHits().getHits()).toByteArray();
        SearchHits none = new SearchHits(new SearchHit[0], response.getHits().getTotalHits(), Float.NaN);
        return Responses.with(response, none, RerankReport.logged(request), 0);
    }

    private static void requireAllShards(SearchResponse response) {
        if (response.isTimedOut() || response.getSuccessfulShards() < response.getTotalShards()) {
            String why = response.getShardFailures().length > 0
                    ? response.getShardFailures()[0].getCause().toString()
                    : "a shard timed out or is unavailable";
            throw new OpenSearchStatusException(
                    "grpc_rerank: cannot log features from a partial result: {}", RestStatus.SERVICE_UNAVAILABLE, why);
        }
    }
}
