package org.rerankserver.plugin.pipeline;

import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import java.util.function.Supplier;
import org.opensearch.action.search.SearchRequest;
import org.opensearch.search.SearchExtBuilder;
import org.opensearch.search.SearchService;
import org.opensearch.search.builder.SearchSourceBuilder;
import org.opensearch.search.pipeline.PipelineProcessingContext;
import org.opensearch.search.pipeline.StatefulSearchRequestProcessor;
import org.rerankserver.plugin.features.FeatureFetchPhase;
import org.rerankserver.plugin.features.FeaturePlan;
import org.rerankserver.plugin.features.FeatureQuery;
import org.rerankserver.plugin.features.FieldSpec;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.search.UbiParams;

/** The request processor: widens a search to the window, and asks the shards for features. */
final class WindowProcessor extends PairedProcessor implements StatefulSearchRequestProcessor {
    enum Mode {
        UNPAIRED,
        SERVE,
        LOG
    }

    private final int window;
    private final List<FeatureQuery> queries;
    private final List<String> columns;
    private final List<FieldSpec> fields;
    private final Supplier<List<Integer>> majors;
    private volatile Mode mode = Mode.UNPAIRED;

    WindowProcessor(
            String tag,
            String description,
            int window,
            List<FeatureQuery> queries,
            List<FieldSpec> fields,
            Supplier<List<Integer>> majors) {
        super(tag, description);
        this.window = window;
        this.queries = queries;
        this.columns = queries.stream().map(FeatureQuery::column).toList();
        this.fields = fields;
        this.majors = majors;
    }

    int window() {
        return window;
    }

    void pair(Mode partner) {
        mode = partner;
    }

    @Override
    public SearchRequest processRequest(SearchRequest request, PipelineProcessingContext context) {
        List<SearchExtBuilder> exts =
                request.source() == null ? List.of() : request.source().ext();
        for (SearchExtBuilder ext : exts) {
            if (ext instanceof RerankParams params) {
                context.setAttribute(PendingSearch.KEY, prepare(request, params.withIds(UbiParams.in(exts))));
                break;
            }
        }
        return request;
    }

    private PendingSearch prepare(SearchRequest request, RerankParams params) {
        if (mode == Mode.UNPAIRED) {
            throw new IllegalArgumentException(
                    "grpc_rerank: this pipeline has the request processor alone. Add grpc_rerank to its response_processors.");
        }
        SearchSourceBuilder source = request.source();
        int from = mode == Mode.LOG ? 0 : Math.max(source.from(), 0);
        int size = mode == Mode.LOG ? window : source.size() < 0 ? SearchService.DEFAULT_SIZE : source.size();
        Reason skip = PassThrough.forKind(request);
        if (skip == null) {
            keepToOneCopy(request, params);
            skip = PassThrough.forPage(from, size, window);
        }
        if (skip != null) {
            return new PendingSearch.Skipped(params, skip);
        }
        FeaturePlan plan;
        try {
            plan = new FeaturePlan(
                    columns,
                    queries.stream().map(query -> query.forSearch(params)).toList(),
                    fields);
        } catch (RerankFailure failure) {
            return new PendingSearch.Failed(params, from, failure);
        }
        widen(source, plan, Math.clamp((long) from + size, window, Integer.MAX_VALUE));
        return new PendingSearch.Widened(
                params, plan, majors.get(), window, from, size, Boolean.TRUE.equals(source.explain()));
    }

    /**
     * Copies of a shard differ in their statistics and in the order of ties, so two pages from different copies would
     * rerank different windows. Pages past the window need the same copies too.
     */
    private static void keepToOneCopy(SearchRequest request, RerankParams params) {
        if (request.preference() == null && request.source().pointInTimeBuilder() == null) {
            request.preference(RerankParams.NAME + Objects.hash(params.userId(), params.query()));
        }
    }

    private void widen(SearchSourceBuilder source, FeaturePlan plan, int size) {
        source.from(0).size(size);
        if (!plan.isEmpty()) {
            List<SearchExtBuilder> exts = new ArrayList<>(source.ext());
            exts.add(plan);
            source.ext(exts).fetchField(FeatureFetchPhase.FIELD);
        }
        if (mode == Mode.LOG) {
            source.fetchSource(false);
        }
    }
}
