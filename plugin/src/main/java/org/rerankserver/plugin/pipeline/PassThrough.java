package org.rerankserver.plugin.pipeline;

import java.util.List;
import org.opensearch.action.search.SearchRequest;
import org.opensearch.action.search.SearchType;
import org.opensearch.search.builder.SearchSourceBuilder;
import org.opensearch.search.sort.ScoreSortBuilder;
import org.opensearch.search.sort.SortBuilder;
import org.opensearch.search.sort.SortOrder;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.Reason.Code;

/** The searches that are left alone. Each method returns why, or null. */
final class PassThrough {
    private PassThrough() {}

    static Reason forKind(SearchRequest request) {
        SearchSourceBuilder source = request.source();
        if (request.scroll() != null) {
            return new Reason(Code.SCROLL, "only a scroll's first page passes through a pipeline");
        }
        if (source.searchAfter() != null) {
            return new Reason(Code.SEARCH_AFTER, "page with from and size instead");
        }
        if (!byScoreAlone(source.sorts())) {
            return new Reason(Code.SORTED, "the search has its own sort");
        }
        if (request.searchType() == SearchType.DFS_QUERY_THEN_FETCH) {
            return new Reason(Code.DFS, "dfs_query_then_fetch would give other feature values than training saw");
        }
        if (source.storedFields() != null && !source.storedFields().fetchFields()) {
            return new Reason(Code.NO_IDS, "with stored_fields: _none_, hits have no _id");
        }
        return null;
    }

    static Reason forPage(int from, int size, int window) {
        if (size == 0) {
            return new Reason(Code.SIZE_ZERO, "the search asks for no hits");
        }
        return from < window
                ? null
                : new Reason(Code.BEYOND_WINDOW, "the page starts after the first " + window + " hits");
    }

    private static boolean byScoreAlone(List<SortBuilder<?>> sorts) {
        return sorts == null
                || sorts.isEmpty()
                || sorts.size() == 1 && sorts.get(0) instanceof ScoreSortBuilder sort && sort.order() == SortOrder.DESC;
    }
}
