package org.rerankserver.plugin.features;

import java.io.IOException;
import org.apache.lucene.index.LeafReaderContext;
import org.apache.lucene.search.DocIdSetIterator;
import org.apache.lucene.search.IndexSearcher;
import org.apache.lucene.search.Query;
import org.apache.lucene.search.ScoreMode;
import org.apache.lucene.search.Scorer;
import org.apache.lucene.search.ScorerSupplier;
import org.apache.lucene.search.TwoPhaseIterator;
import org.apache.lucene.search.Weight;

/** Scores single documents with one query. Within a segment they must come in rising order. */
final class QueryScorer {
    private final Weight weight;
    private LeafReaderContext segment;
    private Scorer scorer;
    private TwoPhaseIterator twoPhase;
    private DocIdSetIterator candidates;

    QueryScorer(IndexSearcher searcher, Query query) throws IOException {
        weight = searcher.createWeight(searcher.rewrite(query), ScoreMode.COMPLETE, 1);
    }

    /** Returns the score that a search for this query would give, or NaN if the document does not match. */
    float score(LeafReaderContext docSegment, int doc) throws IOException {
        try {
            if (segment != docSegment) {
                open(docSegment);
            }
            if (scorer == null) {
                return Float.NaN;
            }
            int next = candidates.docID() < doc ? candidates.advance(doc) : candidates.docID();
            return next == doc && (twoPhase == null || twoPhase.matches()) ? scorer.score() : Float.NaN;
        } catch (IOException | RuntimeException e) {
            segment = null; // a scorer that threw may have stopped anywhere, so the next document gets a new one
            throw e;
        }
    }

    private void open(LeafReaderContext docSegment) throws IOException {
        ScorerSupplier supplier = weight.scorerSupplier(docSegment);
        // A low lead cost tells Lucene that we visit few documents, so it checks them one by one.
        scorer = supplier == null ? null : supplier.get(1);
        if (scorer != null) {
            twoPhase = scorer.twoPhaseIterator();
            candidates = twoPhase == null ? scorer.iterator() : twoPhase.approximation();
        }
        segment = docSegment;
    }
}
