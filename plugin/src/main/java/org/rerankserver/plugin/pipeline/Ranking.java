package org.rerankserver.plugin.pipeline;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.List;
import org.apache.lucene.search.Explanation;
import org.opensearch.search.SearchHit;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;
import org.rerankserver.plugin.search.RerankReport;

/**
 * A server's reply, checked, with the scores that its hits will show.
 *
 * <p>Model scores are lifted by one offset until none is below the floor: the engine's score at the end of a full
 * window, or else 0. Hits past the window can then keep their own scores, and the list still never rises.
 */
final class Ranking {
    private final RerankResponse reply;
    private final int[] order;
    private final float[] modelScores;
    private final float floor;
    private final float offset;

    /** Throws a {@link RerankFailure} for a reply that does not fit. Changes no hit. */
    Ranking(RerankResponse reply, SearchHit[] hits, int window) {
        this.reply = reply;
        int n = Math.min(window, hits.length);
        order = new int[n];
        modelScores = new float[n];
        packed(reply.getOrder(), n, "positions").asIntBuffer().get(order);
        packed(reply.getScores(), n, "scores").asFloatBuffer().get(modelScores);
        boolean[] seen = new boolean[n];
        for (int rank = 0; rank < n; rank++) {
            int position = order[rank];
            require(position >= 0 && position < n && !seen[position], "the order is not a permutation of the hits");
            seen[position] = true;
            require(Float.isFinite(modelScores[rank]), "a score is not finite");
            require(rank == 0 || modelScores[rank] <= modelScores[rank - 1], "the scores rise down the list");
        }
        for (var given : List.of(reply.getExplanation(), reply.getParts())) {
            long cells = (long) n * given.getFeaturesCount();
            packed(given.getValues(), cells, "feature values");
            packed(given.getContributions(), cells, "contributions");
        }
        floor = n == window && hits[n - 1].getScore() > 0 ? hits[n - 1].getScore() : 0;
        offset = n == 0 ? 0 : Math.max(0, floor - modelScores[n - 1]);
        require(n == 0 || Float.isFinite(scoreAt(0)), "the scores span more than a float can hold");
    }

    /** Returns the engine's position of the hit that now has this rank. */
    int positionAt(int rank) {
        return rank < order.length ? order[rank] : rank;
    }

    float scoreAt(int rank) {
        // Rounding keeps the order, but can leave the sum just under the floor.
        return Math.max(floor, modelScores[rank] + offset);
    }

    float maxScore() {
        return order.length == 0 ? Float.NaN : scoreAt(0);
    }

    RerankReport report(String queryId) {
        return RerankReport.reranked(queryId, reply, offset);
    }

    /** Gives the window's hits, which are in the engine's order, their new scores. */
    void rescore(SearchHit[] hits, boolean explain) {
        for (int rank = 0; rank < order.length; rank++) {
            SearchHit hit = hits[order[rank]];
            hit.score(scoreAt(rank));
            if (explain) {
                hit.explanation(explain(rank, hit.getExplanation()));
            }
        }
    }

    private Explanation explain(int rank, Explanation firstStage) {
        List<Explanation> details = new ArrayList<>();
        String model = "model " + reply.getModel();
        List<Explanation> byFeature =
                reply.hasExplanation() ? contributions(reply.getExplanation(), order[rank]) : List.of();
        if (reply.hasParts()) {
            List<Explanation> parts = contributions(reply.getParts(), order[rank]);
            parts.removeFirst(); // a blend has no base
            if (!byFeature.isEmpty()) {
                double sum = byFeature.stream()
                        .mapToDouble(part -> part.getValue().doubleValue())
                        .sum();
                parts.add(Explanation.match(
                        0, "relevance is scaled from", Explanation.match((float) sum, model, byFeature)));
            }
            details.add(Explanation.match(modelScores[rank], "blend of objectives", parts));
        } else {
            details.add(Explanation.match(modelScores[rank], model, byFeature));
        }
        details.add(Explanation.match(offset, "score_offset"));
        if (firstStage != null) {
            details.add(firstStage);
        }
        return Explanation.match(scoreAt(rank), "grpc_rerank: model plus score_offset; last, the first stage", details);
    }

    private static List<Explanation> contributions(org.rerankserver.api.v1.Explanation given, int position) {
        ByteBuffer values = littleEndian(given.getValues());
        ByteBuffer contributions = littleEndian(given.getContributions());
        List<Explanation> details = new ArrayList<>(List.of(Explanation.match(given.getBase(), "base")));
        for (int feature = 0; feature < given.getFeaturesCount(); feature++) {
            int at = (position * given.getFeaturesCount() + feature) * Float.BYTES;
            float value = values.getFloat(at);
            String shown = Float.isNaN(value) ? "missing" : Float.toString(value);
            details.add(Explanation.match(contributions.getFloat(at), given.getFeatures(feature) + " = " + shown));
        }
        return details;
    }

    private static ByteBuffer packed(ByteString bytes, long count, String what) {
        require(bytes.size() == count * 4, "expected " + count + " " + what + " but got " + bytes.size() + " bytes");
        return littleEndian(bytes);
    }

    private static ByteBuffer littleEndian(ByteString bytes) {
        return bytes.asReadOnlyByteBuffer().slice().order(ByteOrder.LITTLE_ENDIAN);
    }

    private static void require(boolean met, String otherwise) {
        if (!met) {
            throw new RerankFailure(Reason.Code.BAD_REPLY, otherwise);
        }
    }
}
