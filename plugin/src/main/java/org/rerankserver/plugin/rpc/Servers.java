package org.rerankserver.plugin.rpc;

import com.google.common.net.HostAndPort;
import io.grpc.Status;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.nio.NioEventLoopGroup;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import org.opensearch.common.settings.ClusterSettings;
import org.opensearch.common.settings.Setting;
import org.opensearch.common.settings.Settings;
import org.opensearch.common.util.concurrent.OpenSearchExecutors;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.api.v1.SendFallbacksRequest;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;

/** One connection for each server in the settings. Pipelines only name them, so no search can open another. */
public final class Servers implements AutoCloseable {
    public static final String DEFAULT_NAME = "default";
    public static final Setting.AffixSetting<String> ADDRESS = Setting.affixKeySetting(
            "grpc_rerank.servers.",
            "address",
            key -> new Setting<>(
                    key, "", value -> checked(key, value), Setting.Property.NodeScope, Setting.Property.Dynamic));

    private static final String DEFAULT_ADDRESS = "127.0.0.1:50051";
    private static final int FALLBACK_PAUSE_MS = 250;

    private final Map<String, Connection> connections = new ConcurrentHashMap<>();
    private final Map<String, MissedSearches> missed = new ConcurrentHashMap<>();
    private EventLoopGroup eventLoop;

    private static String checked(String key, String address) {
        try {
            HostAndPort parsed = HostAndPort.fromString(address);
            if (address.isEmpty() || parsed.getHost().matches("[\\w.:-]+") && parsed.getPortOrDefault(0) > 0) {
                return address;
            }
        } catch (IllegalArgumentException malformed) {
            // reported below
        }
        throw new IllegalArgumentException(
                key + " is [" + address + "]; expected host:port, such as " + DEFAULT_ADDRESS);
    }

    public void start(Settings settings, ClusterSettings clusterSettings, Executor background) {
        // NIO, because OpenSearch's security agent does not see the connections of Netty's native transport.
        eventLoop = new NioEventLoopGroup(1, OpenSearchExecutors.daemonThreadFactory(settings, "grpc_rerank"));
        update(DEFAULT_NAME, "");
        ADDRESS.getAsMap(settings).forEach(this::update);
        clusterSettings.addAffixUpdateConsumer(ADDRESS, this::update, (name, address) -> {});
        background.execute(() -> Rehearsal.run(eventLoop));
    }

    private void update(String name, String address) {
        Connection previous;
        if (!address.isEmpty()) {
            previous = connections.put(name, new Connection(HostAndPort.fromString(address), eventLoop));
            connect(name);
        } else if (name.equals(DEFAULT_NAME)) {
            // Nobody chose this address, so it is not dialled until a pipeline names it.
            previous = connections.put(name, new Connection(HostAndPort.fromString(DEFAULT_ADDRESS), eventLoop));
        } else {
            previous = connections.remove(name);
        }
        if (previous != null) {
            previous.close();
        }
    }

    public Set<String> names() {
        return new TreeSet<>(connections.keySet());
    }

    /** Starts connecting, so that the next search need not. */
    public void connect(String name) {
        Connection connection = connections.get(name);
        if (connection != null) {
            connection.connect();
        }
    }

    /** Completes on the network thread, with the reply or a {@link RerankFailure}. */
    public CompletableFuture<RerankResponse> rerank(String name, RerankRequest request, int timeoutMs) {
        Connection connection = connections.get(name);
        return connection == null
                ? CompletableFuture.failedFuture(
                        new RerankFailure(Reason.Code.UNAVAILABLE, "the server [" + name + "] has no address"))
                : connection.rerank(request, timeoutMs);
    }

    /** Tells the server of a fallback once it answers, at whatever address it has by then. */
    public void missed(String name, Fallback fallback) {
        if (connections.containsKey(name) && !eventLoop.isShuttingDown()) {
            missed.computeIfAbsent(
                            name,
                            key -> new MissedSearches(
                                    batch -> sendFallbacks(name, batch),
                                    task -> eventLoop.schedule(task, FALLBACK_PAUSE_MS, TimeUnit.MILLISECONDS)))
                    .add(fallback);
        }
    }

    private CompletableFuture<?> sendFallbacks(String name, SendFallbacksRequest batch) {
        Connection connection = connections.get(name);
        return connection == null
                ? CompletableFuture.failedFuture(Status.UNIMPLEMENTED.asException())
                : connection.sendFallbacks(batch);
    }

    @Override
    public void close() {
        connections.values().forEach(Connection::close);
        if (eventLoop != null) {
            eventLoop.shutdownGracefully(0, 1, TimeUnit.SECONDS).awaitUninterruptibly(2, TimeUnit.SECONDS);
        }
    }
}
