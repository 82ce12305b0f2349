package org.rerankserver.plugin.pipeline;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import java.util.function.Function;
import org.opensearch.action.search.SearchRequest;
import org.opensearch.action.search.SearchResponse;
import org.opensearch.action.support.ContextPreservingActionListener;
import org.opensearch.common.util.concurrent.ThreadContext;
import org.opensearch.core.action.ActionListener;
import org.opensearch.search.SearchHits;
import org.opensearch.search.pipeline.PipelineProcessingContext;
import org.opensearch.search.pipeline.SearchResponseProcessor;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.search.RerankReport;
import org.rerankserver.plugin.stats.Counters;

/** The response processor for serving: asks the server for an order, and keeps the engine's if anything fails. */
final class RerankProcessor extends PairedProcessor implements SearchResponseProcessor {
    private final Function<RerankRequest, CompletableFuture<RerankResponse>> server;
    private final Consumer<Fallback> fallbacks;
    private final ThreadContext threadContext;
    private final Executor executor;
    private final FailureLog failures;
    private final Counters counters;

    RerankProcessor(
            String tag,
            String description,
            Function<RerankRequest, CompletableFuture<RerankResponse>> server,
            Consumer<Fallback> fallbacks,
            ThreadContext threadContext,
            Executor executor,
            FailureLog failures,
            Counters counters) {
        super(tag, description);
        this.server = server;
        this.fallbacks = fallbacks;
        this.threadContext = threadContext;
        this.executor = executor;
        this.failures = failures;
        this.counters = counters;
    }

    @Override
    public SearchResponse processResponse(SearchRequest request, SearchResponse response) {
        throw new UnsupportedOperationException("grpc_rerank runs only asynchronously");
    }

    @Override
    public void processResponseAsync(
            SearchRequest request,
            SearchResponse response,
            PipelineProcessingContext context,
            ActionListener<SearchResponse> listener) {
        switch (PendingSearch.of(context)) {
            case null -> listener.onResponse(response);
            case PendingSearch.Skipped skipped ->
                listener.onResponse(Responses.with(
                        response, response.getHits(), notReranked(skipped.params(), skipped.reason()), 0));
            case PendingSearch.Failed failed ->
                listener.onResponse(Responses.with(
                        response,
                        response.getHits(),
                        fallBack(failed.params(), failed.from(), response.getHits(), failed.failure(), 0),
                        0));
            case PendingSearch.Widened search ->
                rerank(
                        search,
                        response,
                        ContextPreservingActionListener.wrapPreservingContext(listener, threadContext));
        }
    }

    /** Each step runs inside the future, so whatever it throws still ends in one answer to the listener. */
    private void rerank(
            PendingSearch.Widened search, SearchResponse response, ActionListener<SearchResponse> listener) {
        long start = System.nanoTime();
        SearchHits hits = response.getHits();
        CompletableFuture.completedFuture(hits.getHits())
                .thenApply(search::toRequest)
                .thenCompose(server)
                .thenApply(reply -> new Ranking(reply, hits.getHits(), search.window()))
                // Later processors and the response's rendering must not hold up gRPC's one network thread.
                .handleAsync((ranking, error) -> finish(search, response, ranking, error, start), executor)
                .whenComplete((result, error) -> {
                    if (error == null) {
                        listener.onResponse(result);
                    } else {
                        listener.onFailure(error instanceof Exception e ? e : new CompletionException(error));
                    }
                });
    }

    private SearchResponse finish(
            PendingSearch.Widened search, SearchResponse response, Ranking ranking, Throwable error, long start) {
        SearchHits hits = response.getHits();
        SearchHits page;
        RerankReport report;
        if (error == null) {
            ranking.rescore(hits.getHits(), search.explain());
            page = Responses.page(hits, search.from(), search.size(), ranking::positionAt, ranking.maxScore());
            report = ranking.report(search.params().queryId());
            counters.reranked(System.nanoTime() - start);
        } else {
            page = Responses.page(hits, search.from(), search.size(), rank -> rank, hits.getMaxScore());
            report = fallBack(search.params(), search.from(), page, error, System.nanoTime() - start);
        }
        return Responses.with(response, page, report, TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - start));
    }

    private RerankReport fallBack(RerankParams params, int from, SearchHits page, Throwable error, long waitedNanos) {
        Throwable cause = error instanceof CompletionException ? error.getCause() : error;
        RerankFailure failure = cause instanceof RerankFailure known
                ? known
                : new RerankFailure(new Reason(Reason.Code.PLUGIN_ERROR, "see the node's log"), cause);
        failures.add(params.queryId(), failure);
        RerankRequest.Builder shown = PendingSearch.describe(params, from);
        page.forEach(hit -> shown.addIds(hit.getId()));
        fallbacks.accept(Fallback.newBuilder()
                .setRequest(shown)
                .setReason(failure.reason().code().label())
                .setWaitedMs(waitedNanos / 1e6f)
                .build());
        return notReranked(params, failure.reason());
    }

    private RerankReport notReranked(RerankParams params, Reason reason) {
        counters.notReranked(reason.code());
        return RerankReport.notReranked(params.queryId(), reason);
    }
}
