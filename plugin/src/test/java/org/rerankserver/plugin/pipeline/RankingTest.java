package org.rerankserver.plugin.pipeline;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.List;
import java.util.Random;
import java.util.stream.Stream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;
import org.opensearch.search.SearchHit;
import org.rerankserver.api.v1.Explanation;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;

class RankingTest {
    private static final int[] SWAP = {1, 0};

    static SearchHit[] hits(float... scores) {
        SearchHit[] hits = new SearchHit[scores.length];
        for (int i = 0; i < hits.length; i++) {
            hits[i] = new SearchHit(i, "d" + i, null, null);
            hits[i].score(scores[i]);
        }
        return hits;
    }

    static RerankResponse reply(int[] order, float... scores) {
        ByteBuffer positions = ByteBuffer.allocate(4 * order.length).order(ByteOrder.LITTLE_ENDIAN);
        ByteBuffer values = ByteBuffer.allocate(4 * scores.length).order(ByteOrder.LITTLE_ENDIAN);
        positions.asIntBuffer().put(order);
        values.asFloatBuffer().put(scores);
        return RerankResponse.newBuilder()
                .setOrder(ByteString.copyFrom(positions))
                .setScores(ByteString.copyFrom(values))
                .build();
    }

    private static List<Float> rescored(RerankResponse reply, int window, float... engineScores) {
        SearchHit[] hits = hits(engineScores);
        new Ranking(reply, hits, window).rescore(hits, false);
        return Stream.of(hits).map(SearchHit::getScore).toList();
    }

    @Test
    void aFullWindowIsLiftedToItsLastEngineScore() {
        assertEquals(List.of(8f, 8f + 3, 7f), rescored(reply(SWAP, 1, -2), 2, 9, 8, 7));
    }

    @Test
    void aShortListIsLiftedToZero() {
        assertEquals(List.of(0f, 3f), rescored(reply(SWAP, 1, -2), 3, 9, 8));
    }

    @Test
    void scoresAboveTheFloorAreKept() {
        assertEquals(List.of(20f, 30f), rescored(reply(SWAP, 30, 20), 2, 9, 8));
    }

    @Test
    void roundingNeverMakesScoresRiseOrFallBelowTheFloor() {
        Random random = new Random(0);
        for (int trial = 0; trial < 10_000; trial++) {
            float floor = Math.scalb(random.nextFloat(), random.nextInt(-20, 20));
            float lowest = Math.scalb(random.nextFloat() - 0.5f, random.nextInt(-20, 20));
            Ranking ranking = new Ranking(reply(SWAP, Math.nextUp(lowest), lowest), hits(floor, floor), 2);
            assertTrue(ranking.scoreAt(0) >= ranking.scoreAt(1) && ranking.scoreAt(1) >= floor, floor + " " + lowest);
        }
    }

    static Stream<RerankResponse> badReplies() {
        return Stream.of(
                reply(new int[] {0}, 1),
                reply(SWAP, 1),
                reply(new int[] {0, 0}, 2, 1),
                reply(new int[] {0, 2}, 2, 1),
                reply(new int[] {0, -1}, 2, 1),
                reply(SWAP, 1, 2),
                reply(SWAP, 1, Float.NaN),
                reply(SWAP, Float.POSITIVE_INFINITY, 1),
                reply(SWAP, Float.MAX_VALUE, -Float.MAX_VALUE),
                reply(SWAP, 2, 1).toBuilder()
                        .setExplanation(Explanation.newBuilder().addFeatures("f"))
                        .build());
    }

    @ParameterizedTest
    @MethodSource("badReplies")
    void refusesAReplyThatDoesNotFit(RerankResponse reply) {
        var failure = assertThrows(RerankFailure.class, () -> new Ranking(reply, hits(9, 8), 2));
        assertEquals(Reason.Code.BAD_REPLY, failure.reason().code());
    }
}
