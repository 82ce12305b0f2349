package org.rerankserver.plugin.features;

import java.io.IOException;
import java.util.List;
import org.apache.lucene.index.LeafReaderContext;
import org.apache.lucene.search.Query;
import org.opensearch.common.document.DocumentField;
import org.opensearch.search.fetch.FetchContext;
import org.opensearch.search.fetch.FetchSubPhase;
import org.opensearch.search.fetch.FetchSubPhaseProcessor;
import org.opensearch.search.fetch.subphase.FetchFieldsContext;

/**
 * Computes each hit's features at the shard, and leaves them in one private field.
 *
 * <p>The field holds a little-endian row: a float for each query, then for each field an int count and that many
 * doubles or length-prefixed UTF-8 texts. After an error it holds a message instead, because an exception from here
 * would drop all of the shard's hits.
 */
public final class FeatureFetchPhase implements FetchSubPhase {
    /**
     * Names the private field, and marks a search when listed in its {@code fields}. That loads the source without
     * returning it, and top_hits and inner_hits, which share the search's ext, do not inherit it.
     */
    public static final String FIELD = "_grpc_rerank_features";

    private final FuzzyExpansions fuzzyExpansions = new FuzzyExpansions();

    @Override
    public FetchSubPhaseProcessor getProcessor(FetchContext context) {
        FetchFieldsContext fields = context.fetchFieldsContext();
        boolean marked = fields != null && fields.fields().stream().anyMatch(field -> FIELD.equals(field.field));
        return marked && context.getSearchExt(FeaturePlan.NAME) instanceof FeaturePlan plan
                ? new RowWriter(context, plan)
                : null;
    }

    private final class RowWriter implements FetchSubPhaseProcessor {
        private final List<String> columns;
        private final QueryScorer[] scorers;
        private final Packer row = new Packer();
        private SourceReader source;
        private String setUpError;

        RowWriter(FetchContext context, FeaturePlan plan) {
            columns = plan.columns;
            scorers = new QueryScorer[columns.size()];
            int step = 0;
            try {
                for (; step < scorers.length; step++) {
                    Query query = context.getQueryShardContext()
                            .toQuery(plan.queries.get(step))
                            .query();
                    scorers[step] =
                            new QueryScorer(context.searcher(), fuzzyExpansions.expand(query, context.searcher()));
                }
                var mappings = context.mapperService();
                source = new SourceReader(plan.fields, mappings::fieldType, mappings::sourcePath);
            } catch (IOException | RuntimeException e) {
                setUpError = describe(step, e);
            }
        }

        @Override
        public void setNextReader(LeafReaderContext segment) {}

        @Override
        public void process(HitContext hit) {
            Object value = setUpError == null ? rowOrError(hit) : setUpError;
            hit.hit().setDocumentField(FIELD, new DocumentField(FIELD, List.of(value)));
        }

        private Object rowOrError(HitContext hit) {
            row.clear();
            int step = 0;
            try {
                for (; step < scorers.length; step++) {
                    row.putFloat(scorers[step].score(hit.readerContext(), hit.docId()));
                }
                source.read(hit.sourceLookup().internalSourceRef(), row);
                return row.toArray();
            } catch (IOException | RuntimeException e) {
                return describe(step, e);
            }
        }

        private String describe(int step, Exception error) {
            return step < columns.size()
                    ? FeatureQuery.describe(columns.get(step), error)
                    : "cannot read the fields from _source: " + error;
        }
    }
}
