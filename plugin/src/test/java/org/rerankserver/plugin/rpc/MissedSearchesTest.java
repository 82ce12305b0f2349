package org.rerankserver.plugin.rpc;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.Status;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.CompletableFuture;
import org.junit.jupiter.api.Test;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.SendFallbacksRequest;

class MissedSearchesTest {
    private final Queue<Runnable> tasks = new ArrayDeque<>();
    private final List<SendFallbacksRequest> received = new ArrayList<>();
    private Status answer = Status.UNAVAILABLE;
    private final MissedSearches missed = new MissedSearches(
            batch -> answer.isOk()
                    ? CompletableFuture.completedFuture(received.add(batch))
                    : CompletableFuture.failedFuture(answer.asException()),
            tasks::add);

    @Test
    void everySearchIsSentOrCountedAsLostOnceTheServerIsBack() {
        int n = 2 * MissedSearches.MAX_BYTES / 10_000;
        Fallback large = Fallback.newBuilder().setReason("x".repeat(10_000)).build();
        for (int i = 0; i < n; i++) {
            missed.add(large);
        }
        tasks.remove().run();
        assertEquals(1, tasks.size());
        answer = Status.OK;
        while (!tasks.isEmpty()) {
            tasks.remove().run();
        }
        int sent = received.stream()
                .mapToInt(SendFallbacksRequest::getFallbacksCount)
                .sum();
        assertTrue(sent > MissedSearches.BATCH_SIZE && sent <= n / 2);
        assertEquals(
                n - sent,
                received.stream().mapToLong(SendFallbacksRequest::getNLost).sum());
    }

    @Test
    void aServerWithoutTheCallIsNotAskedAgain() {
        answer = Status.UNIMPLEMENTED;
        missed.add(Fallback.getDefaultInstance());
        tasks.remove().run();
        assertTrue(tasks.isEmpty());
    }
}
