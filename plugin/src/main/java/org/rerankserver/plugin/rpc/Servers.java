package org.rerankserver.plugin.rpc;

import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.nio.NioEventLoopGroup;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executor;
import java.util.concurrent.TimeUnit;
import org.apache.logging.log4j.LogManager;
import org.apache.logging.log4j.Logger;
import org.opensearch.common.settings.ClusterSettings;
import org.opensearch.common.settings.Setting;
import org.opensearch.common.settings.Settings;
import org.opensearch.common.util.concurrent.OpenSearchExecutors;
import org.rerankserver.api.v1.Fallback;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;

/** The servers in the settings. Pipelines only name them, so no search can open another connection. */
public final class Servers implements AutoCloseable {
    public static final String DEFAULT_NAME = "default";

    private static final Logger logger = LogManager.getLogger(Servers.class);

    private final Map<String, Server> servers = new ConcurrentHashMap<>();

    /** Holds null for a name whose entries are unusable. */
    private Map<String, Credentials> credentials = new HashMap<>();

    private EventLoopGroup eventLoop;

    public static List<Setting<?>> settings() {
        List<Setting<?>> all = new ArrayList<>(ServerSettings.ALL);
        all.addAll(Credentials.ALL);
        return all;
    }

    public synchronized void start(Settings settings, ClusterSettings clusterSettings, Executor background) {
        // NIO, because OpenSearch's security agent does not see the connections of Netty's native transport.
        eventLoop = new NioEventLoopGroup(1, OpenSearchExecutors.daemonThreadFactory(settings, "grpc_rerank"));
        for (String name : Credentials.namesIn(settings)) {
            try {
                credentials.put(name, Credentials.read(name, settings));
            } catch (RuntimeException e) { // which must not keep a node from starting
                credentials.put(name, null);
                logger.error("searches will not be reranked by [{}]: {}", name, e.getMessage());
            }
        }
        update(DEFAULT_NAME, settings);
        ServerSettings.ADDRESS.getNamespaces(settings).forEach(name -> update(name, settings));
        clusterSettings.addAffixGroupUpdateConsumer(ServerSettings.ALL, this::update);
        background.execute(() -> Rehearsal.run(eventLoop));
    }

    private synchronized void update(String name, Settings settings) {
        ServerSettings wanted = ServerSettings.read(name, settings);
        Server server = servers.containsKey(name) ? servers.get(name) : new Server(name, eventLoop);
        try {
            server.configure(wanted, credentials.getOrDefault(name, Credentials.NONE));
        } catch (RuntimeException e) { // which must not keep a node from applying the cluster's state
            server.configure(wanted, null);
            logger.error("searches will not be reranked by [" + name + "]", e);
        }
        if (wanted.addresses().isEmpty()) {
            servers.remove(name);
            return;
        }
        servers.put(name, server);
        // Nobody chose the default address, so it is not dialled until a pipeline names it.
        if (ServerSettings.ADDRESS.getConcreteSettingForNamespace(name).exists(settings)) {
            server.connect();
        }
    }

    /** Takes all of a reloaded keystore's entries, or throws and keeps the old ones. */
    public synchronized void reload(Settings keystore) {
        Map<String, Credentials> fresh = new HashMap<>();
        Credentials.namesIn(keystore).forEach(name -> fresh.put(name, Credentials.read(name, keystore)));
        servers.forEach((name, server) -> {
            if (fresh.containsKey(name) || credentials.containsKey(name)) {
                server.configure(server.settings(), fresh.getOrDefault(name, Credentials.NONE));
                server.connect();
            }
        });
        credentials = fresh;
    }

    public Set<String> names() {
        return new TreeSet<>(servers.keySet());
    }

    /** Starts connecting, so that the next search need not. */
    public void connect(String name) {
        if (servers.get(name) instanceof Server server) {
            server.connect();
        }
    }

    /** Completes on the network thread, with the reply or a {@link RerankFailure}. */
    public CompletableFuture<RerankResponse> rerank(String name, RerankRequest request, int timeoutMs) {
        return servers.get(name) instanceof Server server
                ? server.rerank(request, timeoutMs)
                : CompletableFuture.failedFuture(
                        new RerankFailure(Reason.Code.UNAVAILABLE, "the server [" + name + "] has no address"));
    }

    public void missed(String name, Fallback fallback) {
        if (servers.get(name) instanceof Server server) {
            server.missed(fallback);
        }
    }

    public Map<String, Object> stats() {
        Map<String, Object> byName = new TreeMap<>();
        servers.forEach((name, server) -> byName.put(name, server.stats()));
        return byName;
    }

    @Override
    public void close() {
        servers.values().forEach(Server::close);
        if (eventLoop != null) {
            eventLoop.shutdownGracefully(0, 1, TimeUnit.SECONDS).awaitUninterruptibly(2, TimeUnit.SECONDS);
        }
    }
}
