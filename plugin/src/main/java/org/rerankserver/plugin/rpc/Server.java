package org.rerankserver.plugin.rpc;

import io.grpc.Deadline;
import io.grpc.Status;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.LongAdder;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.api.v1.SendFallbacksRequest;
import org.rerankserver.plugin.search.Reason.Code;
import org.rerankserver.plugin.search.RerankFailure;

/** What a pipeline names. It outlives changes to its settings, which replace only its pool. */
final class Server implements AutoCloseable {
    private static final int FALLBACK_PAUSE_MS = 250;

    private final String name;
    private final EventLoopGroup eventLoop;
    private final MissedSearches missed;
    private final AtomicInteger inFlight = new AtomicInteger();
    private final LongAdder retries = new LongAdder();
    private volatile ServerSettings settings;
    private volatile Pool pool;

    Server(String name, EventLoopGroup eventLoop) {
        this.name = name;
        this.eventLoop = eventLoop;
        missed = new MissedSearches(
                this::sendFallbacks, task -> eventLoop.schedule(task, FALLBACK_PAUSE_MS, TimeUnit.MILLISECONDS));
    }

    ServerSettings settings() {
        return settings;
    }

    /** With null for credentials, which could not be read, nothing is dialled: plain text is no substitute. */
    void configure(ServerSettings wanted, Credentials credentials) {
        Pool previous = pool;
        settings = wanted;
        pool = credentials == null ? null : new Pool(wanted, credentials, eventLoop);
        if (previous != null) {
            previous.close();
        }
    }

    void connect() {
        if (pool instanceof Pool current) {
            current.connect();
        }
    }

    CompletableFuture<RerankResponse> rerank(RerankRequest request, int timeoutMs) {
        int limit = settings.maxInFlight();
        if (inFlight.incrementAndGet() > limit) {
            inFlight.decrementAndGet();
            return failed(Code.OVERLOADED, "this node already waits for " + limit + " calls");
        }
        // Inside the future, so that nothing thrown can keep its place.
        return CompletableFuture.completedFuture(Connection.after(timeoutMs))
                .thenCompose(deadline -> attempt(request, deadline, null))
                .handle((reply, error) -> {
                    inFlight.decrementAndGet();
                    if (error != null) {
                        throw CallFailures.explain(error, name, timeoutMs);
                    }
                    return reply;
                });
    }

    private CompletableFuture<RerankResponse> attempt(RerankRequest request, Deadline deadline, Connection failed) {
        if (!(pool instanceof Pool current)) {
            return failed(
                    Code.UNAVAILABLE, "the keystore's entries for [" + name + "] are unusable; see the node's log");
        }
        current.spread();
        current.connect();
        Connection connection = current.choose(failed);
        if (connection == null) {
            return failed(Code.UNAVAILABLE, "the rerank server has stopped answering");
        }
        boolean mayRetry = failed == null && connection.health() != Connection.Health.DOWN;
        return connection.rerank(request, deadline).exceptionallyCompose(error -> {
            if (!mayRetry || !CallFailures.lostItsWorker(error) || deadline.isExpired()) {
                return CompletableFuture.failedFuture(error);
            }
            retries.increment();
            return attempt(request, deadline, connection);
        });
    }

    private static CompletableFuture<RerankResponse> failed(Code code, String detail) {
        return CompletableFuture.failedFuture(new RerankFailure(code, detail));
    }

    /** Tells the server of a fallback once it answers, at whatever address it has by then. */
    void missed(Fallback fallback) {
        if (!eventLoop.isShuttingDown()) {
            missed.add(fallback);
        }
    }

    /** Leaves dialling again to the searches, and to gRPC's own backoff. */
    private CompletableFuture<?> sendFallbacks(SendFallbacksRequest batch) {
        if (settings.addresses().isEmpty()) {
            return CompletableFuture.failedFuture(Status.UNIMPLEMENTED.asException());
        }
        return pool instanceof Pool current && current.choose(null) instanceof Connection connection
                ? connection.sendFallbacks(batch)
                : CompletableFuture.failedFuture(Status.UNAVAILABLE.asException());
    }

    Map<String, Object> stats() {
        return Map.of(
                "in_flight", inFlight.get(),
                "retries", retries.sum(),
                "connections", pool instanceof Pool current ? current.stats() : List.of());
    }

    @Override
    public void close() {
        if (pool instanceof Pool current) {
            current.close();
        }
    }
}
