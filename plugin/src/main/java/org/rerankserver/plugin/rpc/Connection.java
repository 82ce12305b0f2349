package org.rerankserver.plugin.rpc;

import com.google.common.net.HostAndPort;
import io.grpc.ConnectivityState;
import io.grpc.ManagedChannel;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioSocketChannel;
import io.grpc.stub.StreamObserver;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;
import java.util.function.UnaryOperator;
import org.rerankserver.api.v1.EventServiceGrpc;
import org.rerankserver.api.v1.Receipt;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.api.v1.RerankServiceGrpc;
import org.rerankserver.api.v1.SendFallbacksRequest;

/** The channel to one server. */
final class Connection implements AutoCloseable {
    private static final long REDIAL_NANOS = TimeUnit.MILLISECONDS.toNanos(100);
    private static final int CONNECT_TIMEOUT_MS = 2000;
    private static final int FALLBACKS_TIMEOUT_MS = 15_000;
    private static final int MAX_REPLY_BYTES = 64 << 20;

    private final ManagedChannel channel;
    private final AtomicLong lastRedial = new AtomicLong(System.nanoTime() - REDIAL_NANOS);

    Connection(HostAndPort address, EventLoopGroup eventLoop) {
        this(
                NettyChannelBuilder.forAddress(address.getHost(), address.getPort())
                        .channelType(NioSocketChannel.class)
                        .withOption(ChannelOption.CONNECT_TIMEOUT_MILLIS, CONNECT_TIMEOUT_MS),
                eventLoop);
    }

    Connection(NettyChannelBuilder builder, EventLoopGroup eventLoop) {
        channel = builder.eventLoopGroup(eventLoop)
                .directExecutor()
                .usePlaintext()
                .proxyDetector(target -> null)
                .disableServiceConfigLookUp()
                .maxInboundMessageSize(MAX_REPLY_BYTES)
                .build();
    }

    void connect() {
        redialIfDown();
        channel.getState(true);
    }

    CompletableFuture<RerankResponse> rerank(RerankRequest request, int timeoutMs) {
        redialIfDown();
        var reply = new Reply<>(RerankResponse.getDefaultInstance(), error -> CallFailures.explain(error, timeoutMs));
        RerankServiceGrpc.newStub(channel)
                .withDeadlineAfter(timeoutMs, TimeUnit.MILLISECONDS)
                .rerank(request, reply);
        return reply.result;
    }

    /** Leaves dialling again to the searches, and to gRPC's own backoff. */
    CompletableFuture<Receipt> sendFallbacks(SendFallbacksRequest batch) {
        var reply = new Reply<>(Receipt.getDefaultInstance(), error -> error);
        EventServiceGrpc.newStub(channel)
                .withDeadlineAfter(FALLBACKS_TIMEOUT_MS, TimeUnit.MILLISECONDS)
                .sendFallbacks(batch, reply);
        return reply.result;
    }

    private static final class Reply<T> implements StreamObserver<T> {
        private final CompletableFuture<T> result = new CompletableFuture<>();
        private final UnaryOperator<Throwable> explain;
        private T value;

        Reply(T absent, UnaryOperator<Throwable> explain) {
            this.value = absent;
            this.explain = explain;
        }

        @Override
        public void onNext(T received) {
            value = received;
        }

        @Override
        public void onError(Throwable error) {
            result.completeExceptionally(explain.apply(error));
        }

        @Override
        public void onCompleted() {
            result.complete(value);
        }
    }

    /**
     * After a failed attempt gRPC refuses calls through a backoff of up to two minutes. An idle channel instead dials
     * at the next call and lets it wait for the outcome, so the first search after a server's return is reranked.
     */
    private void redialIfDown() {
        if (channel.getState(false) == ConnectivityState.TRANSIENT_FAILURE) {
            long last = lastRedial.get();
            long now = System.nanoTime();
            if (now - last >= REDIAL_NANOS && lastRedial.compareAndSet(last, now)) {
                channel.enterIdle();
            }
        }
    }

    /** Lets calls in flight finish. */
    @Override
    public void close() {
        channel.shutdown();
    }
}
