package org.rerankserver.plugin.rpc;

import com.google.protobuf.Empty;
import io.grpc.CallOptions;
import io.grpc.ConnectivityState;
import io.grpc.Deadline;
import io.grpc.ManagedChannel;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.protobuf.ProtoUtils;
import io.grpc.stub.ClientCalls;
import io.grpc.stub.StreamObserver;
import java.util.Locale;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.LongAdder;
import org.rerankserver.api.v1.EventServiceGrpc;
import org.rerankserver.api.v1.Receipt;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.api.v1.RerankServiceGrpc;
import org.rerankserver.api.v1.SendFallbacksRequest;

/** One channel, and so one worker of one server. It knows whether a call on it is worth making. */
final class Connection implements AutoCloseable {
    /** From best to worst. */
    enum Health {
        READY,
        /** Dialling, or being asked whether it is alive. */
        UNSURE,
        /** The last attempt to dial failed, and a call would fail at once. */
        DOWN,
        /** Frozen or cut off: a call would wait out its deadline. */
        SILENT
    }

    private static final int REDIAL_MS = 100;
    private static final int FIRST_PROBE_MS = 300;
    private static final int PROBE_MS = 1000;
    private static final int FALLBACKS_TIMEOUT_MS = 15_000;
    private static final int MAX_REPLY_BYTES = 64 << 20;

    /** Any answer will do, even that there is no such method, so its content is not read. */
    private static final MethodDescriptor<Empty, Empty> HEALTH_CHECK = MethodDescriptor.newBuilder(
                    ProtoUtils.marshaller(Empty.getDefaultInstance()),
                    ProtoUtils.marshaller(Empty.getDefaultInstance()))
            .setType(MethodDescriptor.MethodType.UNARY)
            .setFullMethodName("grpc.health.v1.Health/Check")
            .build();

    private final ManagedChannel channel;
    private final Throttle redials = new Throttle(REDIAL_MS);
    private final AtomicInteger inFlight = new AtomicInteger();
    private final LongAdder replies = new LongAdder();
    private final AtomicBoolean probing = new AtomicBoolean();
    private volatile boolean silent;
    private volatile long worker;

    Connection(NettyChannelBuilder builder, EventLoopGroup eventLoop) {
        channel = builder.eventLoopGroup(eventLoop)
                .directExecutor()
                .proxyDetector(target -> null)
                .disableServiceConfigLookUp()
                .maxInboundMessageSize(MAX_REPLY_BYTES)
                .build();
    }

    String address() {
        return channel.authority();
    }

    int inFlight() {
        return inFlight.get();
    }

    /** Returns the process that answered last, or 0 if that is not known. */
    long worker() {
        return worker;
    }

    Health health() {
        if (silent) {
            return Health.SILENT;
        }
        return switch (channel.getState(false)) {
            case READY -> probing.get() ? Health.UNSURE : Health.READY;
            case IDLE, CONNECTING -> Health.UNSURE;
            case TRANSIENT_FAILURE, SHUTDOWN -> Health.DOWN;
        };
    }

    /**
     * After a failed attempt gRPC refuses calls through a backoff of up to two minutes. An idle channel instead dials
     * at once and lets calls wait for the outcome, so the first search after a server's return is reranked.
     */
    void connect() {
        if (channel.getState(true) == ConnectivityState.TRANSIENT_FAILURE && redials.isDue()) {
            redial();
        }
    }

    /** Calls in flight finish on the old socket. */
    void redial() {
        worker = 0;
        channel.enterIdle();
        channel.getState(true);
    }

    CompletableFuture<RerankResponse> rerank(RerankRequest request, Deadline deadline) {
        var call = call(RerankServiceGrpc.getRerankMethod(), request, deadline);
        inFlight.incrementAndGet();
        return call.whenComplete((reply, error) -> {
            inFlight.decrementAndGet();
            if (error == null) {
                replies.increment();
                worker = reply.getWorker();
            } else if (timedOut(error) && probing.compareAndSet(false, true)) {
                // A slow model, or a searcher's short deadline, must not take a sound server out of use.
                probe(FIRST_PROBE_MS);
            }
        });
    }

    CompletableFuture<Receipt> sendFallbacks(SendFallbacksRequest batch) {
        return call(EventServiceGrpc.getSendFallbacksMethod(), batch, after(FALLBACKS_TIMEOUT_MS));
    }

    /** While the server is silent one probe always waits at it, so its return is noticed at once. */
    private void probe(int timeoutMs) {
        call(HEALTH_CHECK, Empty.getDefaultInstance(), after(timeoutMs)).whenComplete((reply, error) -> {
            silent = error != null && timedOut(error);
            if (silent) {
                redial(); // the socket's other end may be gone for good
                probe(PROBE_MS);
            } else {
                probing.set(false);
            }
        });
    }

    static Deadline after(int timeoutMs) {
        return Deadline.after(timeoutMs, TimeUnit.MILLISECONDS);
    }

    private static boolean timedOut(Throwable error) {
        return Status.fromThrowable(error).getCode() == Status.Code.DEADLINE_EXCEEDED;
    }

    private <Q, R> CompletableFuture<R> call(MethodDescriptor<Q, R> method, Q request, Deadline deadline) {
        var result = new CompletableFuture<R>();
        var call = channel.newCall(method, CallOptions.DEFAULT.withDeadline(deadline));
        ClientCalls.asyncUnaryCall(call, request, new StreamObserver<R>() {
            private R reply;

            @Override
            public void onNext(R received) {
                reply = received;
            }

            @Override
            public void onError(Throwable error) {
                result.completeExceptionally(error);
            }

            @Override
            public void onCompleted() {
                if (reply == null) {
                    onError(Status.INTERNAL.withDescription("no message").asException());
                } else {
                    result.complete(reply);
                }
            }
        });
        return result;
    }

    Map<String, Object> stats() {
        return Map.of(
                "address", address(),
                "state", health().name().toLowerCase(Locale.ROOT),
                "worker", Long.toHexString(worker),
                "replies", replies.sum());
    }

    /** Lets calls in flight finish. */
    @Override
    public void close() {
        channel.shutdown();
    }
}
