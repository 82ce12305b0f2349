package org.rerankserver.plugin.rpc;

import com.google.protobuf.InvalidProtocolBufferException;
import io.grpc.Status;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import java.util.function.Function;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.SendFallbacksRequest;

/**
 * Keeps the searches that fell back until their server can be told, so that an experiment counts them in their users'
 * arms. Without them, an arm that often times out would be judged only on the searches that it answered.
 */
final class MissedSearches {
    static final int MAX_BYTES = 16 << 20;
    static final int BATCH_SIZE = 500;

    private static final Set<Status.Code> REFUSALS = Set.of(Status.Code.UNIMPLEMENTED, Status.Code.INVALID_ARGUMENT);
    private static final int OVERHEAD_BYTES = 100;

    /** Serialized, since the message's objects take several times the room. */
    private record Missed(byte[] fallback, long nanos) {}

    private final Function<SendFallbacksRequest, CompletableFuture<?>> server;
    private final Executor later;
    private final Deque<Missed> waiting = new ArrayDeque<>();
    private long bytes;
    private long lost;
    private boolean busy;

    /** {@code later} runs each task after a pause. */
    MissedSearches(Function<SendFallbacksRequest, CompletableFuture<?>> server, Executor later) {
        this.server = server;
        this.later = later;
    }

    synchronized void add(Fallback fallback) {
        int size = fallback.getSerializedSize() + OVERHEAD_BYTES;
        if (bytes + size > MAX_BYTES) {
            lost++;
        } else {
            bytes += size;
            waiting.add(new Missed(fallback.toByteArray(), System.nanoTime()));
        }
        if (!busy) {
            busy = true;
            later.execute(this::send);
        }
    }

    private void send() {
        SendFallbacksRequest batch = nextBatch();
        server.apply(batch).whenComplete((receipt, error) -> {
            boolean done = error == null
                    || REFUSALS.contains(Status.fromThrowable(error).getCode());
            if (!done || remove(batch)) {
                later.execute(this::send);
            }
        });
    }

    private synchronized SendFallbacksRequest nextBatch() {
        var batch = SendFallbacksRequest.newBuilder().setNLost(lost);
        waiting.stream().limit(BATCH_SIZE).forEach(missed -> {
            try {
                batch.addFallbacks(Fallback.newBuilder()
                        .mergeFrom(missed.fallback())
                        .setAgeMs(TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - missed.nanos())));
            } catch (InvalidProtocolBufferException impossible) {
                throw new IllegalStateException(impossible);
            }
        });
        return batch.build();
    }

    /** Returns whether more is waiting. */
    private synchronized boolean remove(SendFallbacksRequest sent) {
        for (int i = 0; i < sent.getFallbacksCount(); i++) {
            bytes -= waiting.remove().fallback().length + OVERHEAD_BYTES;
        }
        lost -= sent.getNLost();
        busy = !waiting.isEmpty() || lost > 0;
        return busy;
    }
}
