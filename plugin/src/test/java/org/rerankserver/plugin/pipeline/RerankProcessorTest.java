package org.rerankserver.plugin.pipeline;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.function.Function;
import org.junit.jupiter.api.Test;
import org.opensearch.action.search.SearchRequest;
import org.opensearch.action.search.SearchResponse;
import org.opensearch.action.search.ShardSearchFailure;
import org.opensearch.common.settings.Settings;
import org.opensearch.common.util.concurrent.ThreadContext;
import org.opensearch.core.action.ActionListener;
import org.opensearch.search.SearchHits;
import org.opensearch.search.internal.InternalSearchResponse;
import org.opensearch.search.pipeline.PipelineProcessingContext;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.plugin.features.FeaturePlan;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.stats.Counters;

class RerankProcessorTest {
    private final ThreadContext threadContext = new ThreadContext(Settings.EMPTY);
    private final List<SearchResponse> answers = new ArrayList<>();
    private final List<Fallback> fallbacks = new ArrayList<>();
    private String headerSeen;

    /** Asks for the best one of two hits. */
    private void search(Function<RerankRequest, CompletableFuture<RerankResponse>> server) {
        var params = new RerankParams("x", "", Map.of(), "q", RerankParams.Choice.NONE, 0);
        var context = new PipelineProcessingContext();
        var plan = new FeaturePlan(List.of(), List.of(), List.of());
        context.setAttribute(PendingSearch.KEY, new PendingSearch.Widened(params, plan, List.of(3), 2, 0, 1, false));
        var sections = new InternalSearchResponse(
                new SearchHits(RankingTest.hits(9, 8), null, 9), null, null, null, false, null, 1);
        var response = new SearchResponse(
                sections, null, 1, 1, 0, 5, ShardSearchFailure.EMPTY_ARRAY, SearchResponse.Clusters.EMPTY);
        ActionListener<SearchResponse> listener = ActionListener.wrap(
                answer -> {
                    answers.add(answer);
                    headerSeen = threadContext.getHeader("X-Opaque-Id");
                },
                error -> answers.add(null));
        new RerankProcessor(
                        null,
                        null,
                        server,
                        fallbacks::add,
                        threadContext,
                        Runnable::run,
                        new FailureLog(),
                        new Counters())
                .processResponseAsync(new SearchRequest(), response, context, listener);
    }

    @Test
    void returnsAtOnceAndAnswersLaterInTheCallersThreadContext() {
        var reply = new CompletableFuture<RerankResponse>();
        try (var ignored = threadContext.stashContext()) {
            threadContext.putHeader("X-Opaque-Id", "caller");
            search(request -> reply);
        }
        assertTrue(answers.isEmpty());
        reply.complete(RankingTest.reply(new int[] {1, 0}, 2, 1));
        assertEquals("d1", answers.get(0).getHits().getAt(0).getId());
        assertEquals("caller", headerSeen);
        assertTrue(fallbacks.isEmpty());
    }

    @Test
    void anUnforeseenErrorStillGivesTheEnginesPageOnce() {
        search(request -> {
            throw new NoClassDefFoundError("secret");
        });
        assertEquals(1, answers.size());
        assertEquals(1, answers.get(0).getHits().getHits().length);
        assertEquals("d0", answers.get(0).getHits().getAt(0).getId());
        assertTrue(answers.get(0).toString().contains("plugin_error: "));
        assertFalse(answers.get(0).toString().contains("secret"));
        assertEquals("plugin_error", fallbacks.getFirst().getReason());
        assertEquals(List.of("d0"), fallbacks.getFirst().getRequest().getIdsList());
    }
}
