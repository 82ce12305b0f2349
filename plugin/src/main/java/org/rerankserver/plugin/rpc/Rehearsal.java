package org.rerankserver.plugin.rpc;

import io.grpc.Server;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.grpc.netty.NettyServerBuilder;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.local.LocalAddress;
import io.grpc.netty.shaded.io.netty.channel.local.LocalChannel;
import io.grpc.netty.shaded.io.netty.channel.local.LocalServerChannel;
import io.grpc.stub.StreamObserver;
import java.io.IOException;
import org.apache.logging.log4j.LogManager;
import org.apache.logging.log4j.Logger;
import org.rerankserver.api.v1.Field;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.api.v1.RerankServiceGrpc;

/**
 * Makes one call to a stand-in server inside this JVM, with no socket.
 *
 * <p>A JVM's first call spends longer loading classes than a search's deadline allows, and the real server may not
 * exist until just before the first search.
 */
final class Rehearsal {
    private static final Logger logger = LogManager.getLogger(Rehearsal.class);
    private static final int TIMEOUT_MS = 30_000;

    private Rehearsal() {}

    static void run(EventLoopGroup eventLoop) {
        try {
            call(eventLoop);
            logger.info("gRPC is warmed up");
        } catch (IOException | RuntimeException | LinkageError e) {
            logger.warn("gRPC could not be warmed up, so the first searches may miss their deadline", e);
        }
    }

    private static void call(EventLoopGroup eventLoop) throws IOException {
        Server server = NettyServerBuilder.forAddress(LocalAddress.ANY)
                .channelType(LocalServerChannel.class)
                .withChildOption(ChannelOption.SO_KEEPALIVE, null) // unset, or Netty warns that it is unknown
                .bossEventLoopGroup(eventLoop)
                .workerEventLoopGroup(eventLoop)
                .directExecutor()
                .addService(new RerankServiceGrpc.RerankServiceImplBase() {
                    @Override
                    public void rerank(RerankRequest request, StreamObserver<RerankResponse> reply) {
                        reply.onNext(
                                RerankResponse.newBuilder().setModel("none").build());
                        reply.onCompleted();
                    }
                })
                .build()
                .start();
        NettyChannelBuilder channel = NettyChannelBuilder.forAddress(
                        server.getListenSockets().get(0))
                .channelType(LocalChannel.class, LocalAddress.class)
                .withOption(ChannelOption.SO_KEEPALIVE, null)
                .overrideAuthority("rehearsal")
                .usePlaintext();
        try (Connection connection = new Connection(channel, eventLoop)) {
            RerankRequest request = RerankRequest.newBuilder()
                    .addIds("1")
                    .putContext("key", "value")
                    .addFields(Field.newBuilder().addTexts("text"))
                    .build();
            connection.rerank(request, Connection.after(TIMEOUT_MS)).join();
        } finally {
            server.shutdownNow();
        }
    }
}
