package org.rerankserver.plugin.features;

import java.io.IOException;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.apache.lucene.index.IndexReader;
import org.apache.lucene.index.LeafReaderContext;
import org.apache.lucene.index.Term;
import org.apache.lucene.search.BlendedTermQuery;
import org.apache.lucene.search.BooleanClause;
import org.apache.lucene.search.BooleanQuery;
import org.apache.lucene.search.BoostQuery;
import org.apache.lucene.search.DisjunctionMaxQuery;
import org.apache.lucene.search.FuzzyQuery;
import org.apache.lucene.search.IndexSearcher;
import org.apache.lucene.search.Query;
import org.apache.lucene.search.QueryVisitor;
import org.opensearch.common.cache.Cache;
import org.opensearch.common.cache.CacheBuilder;
import org.rerankserver.plugin.host.Host;

/**
 * Remembers which terms a fuzzy word stands for, until the shard's next refresh.
 *
 * <p>Lucene builds automata for each fuzzy word of each search. That takes as long as ten other features together,
 * and searchers repeat the same few thousand words.
 */
final class FuzzyExpansions {
    /** About 20 MB, counting each word's terms once per segment. */
    private static final long MAX_TERM_STATES = 100_000;

    /** Field-level security hides a field from some searchers of the same reader. */
    private record Key(IndexReader.CacheKey reader, int segmentsWithField, FuzzyQuery word) {}

    private final Cache<Key, BlendedTermQuery> known = CacheBuilder.<Key, BlendedTermQuery>builder()
            .setMaximumWeight(MAX_TERM_STATES)
            .weigher(FuzzyExpansions::weigh)
            .build();

    /** Returns a query that scores the same, with its fuzzy words expanded. */
    Query expand(Query query, IndexSearcher searcher) throws IOException {
        // Subclasses may score otherwise, so they are left alone.
        if (query.getClass() == FuzzyQuery.class) {
            return expandWord((FuzzyQuery) query, searcher);
        }
        if (query.getClass() == BooleanQuery.class) {
            BooleanQuery bool = (BooleanQuery) query;
            var copy = new BooleanQuery.Builder().setMinimumNumberShouldMatch(bool.getMinimumNumberShouldMatch());
            for (BooleanClause clause : bool) {
                copy.add(expand(Host.query(clause), searcher), Host.occur(clause));
            }
            return copy.build();
        }
        if (query instanceof BoostQuery boosted) {
            return new BoostQuery(expand(boosted.getQuery(), searcher), boosted.getBoost());
        }
        if (query instanceof DisjunctionMaxQuery best) {
            List<Query> options = new ArrayList<>();
            for (Query option : best) {
                options.add(expand(option, searcher));
            }
            return new DisjunctionMaxQuery(options, best.getTieBreakerMultiplier());
        }
        return query;
    }

    private Query expandWord(FuzzyQuery word, IndexSearcher searcher) throws IOException {
        IndexReader.CacheHelper identity = searcher.getIndexReader().getReaderCacheHelper();
        if (identity == null) {
            return word;
        }
        int segments = 0;
        for (LeafReaderContext segment : searcher.getIndexReader().leaves()) {
            segments += segment.reader().terms(word.getField()) == null ? 0 : 1;
        }
        Key key = new Key(identity.getKey(), segments, word);
        Query expanded = known.get(key);
        if (expanded == null) {
            expanded = word.rewrite(searcher);
            if (expanded instanceof BlendedTermQuery terms) {
                known.put(key, terms);
            }
        }
        return expanded;
    }

    private static long weigh(Key key, BlendedTermQuery expanded) {
        Set<Term> terms = new HashSet<>();
        expanded.visit(QueryVisitor.termCollector(terms));
        return 2 + (long) terms.size() * (1 + key.segmentsWithField());
    }
}
