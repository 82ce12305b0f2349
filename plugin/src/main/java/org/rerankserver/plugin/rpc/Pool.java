package org.rerankserver.plugin.rpc;

import com.google.common.net.HostAndPort;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.channel.ChannelOption;
import io.grpc.netty.shaded.io.netty.channel.EventLoopGroup;
import io.grpc.netty.shaded.io.netty.channel.socket.nio.NioSocketChannel;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.atomic.AtomicInteger;
import org.rerankserver.plugin.rpc.Connection.Health;

/** The connections to all of one name's addresses, and the choice among them. */
final class Pool implements AutoCloseable {
    private static final int CONNECT_TIMEOUT_MS = 2000;
    private static final int SPREAD_MS = 250;

    private final List<Connection> connections = new ArrayList<>();
    private final AtomicInteger turn = new AtomicInteger();
    private final Throttle spreading = new Throttle(SPREAD_MS);

    Pool(ServerSettings settings, Credentials credentials, EventLoopGroup eventLoop) {
        for (int i = 0; i < settings.connections(); i++) {
            for (HostAndPort address : settings.addresses()) {
                NettyChannelBuilder channel = NettyChannelBuilder.forAddress(address.getHost(), address.getPort())
                        .channelType(NioSocketChannel.class)
                        .withOption(ChannelOption.CONNECT_TIMEOUT_MILLIS, CONNECT_TIMEOUT_MS);
                connections.add(new Connection(credentials.applyTo(channel, settings.tls()), eventLoop));
            }
        }
    }

    /** Dials whatever is not connected. */
    void connect() {
        connections.forEach(Connection::connect);
    }

    /**
     * Returns the healthiest connection with the fewest calls, taking equals in turn, or null if all are silent.
     *
     * @param failed the connection on which this call has just failed, or null
     */
    Connection choose(Connection failed) {
        Connection best = null;
        long leastCost = Long.MAX_VALUE;
        int first = turn.getAndIncrement();
        for (int i = 0; i < connections.size(); i++) {
            Connection connection = connections.get(Math.floorMod(first + i, connections.size()));
            Health health = connection.health();
            long cost = ((long) rank(connection, health, failed) << Integer.SIZE) + connection.inFlight();
            if (health != Health.SILENT && cost < leastCost) {
                best = connection;
                leastCost = cost;
            }
        }
        return best;
    }

    /** A server's other connections may not have heard of its death yet, so another server comes before them. */
    private static int rank(Connection connection, Health health, Connection failed) {
        if (health == Health.DOWN) {
            return 5;
        }
        if (connection == failed) {
            return 4;
        }
        boolean sameServer = failed != null && failed.address().equals(connection.address());
        return (health == Health.READY ? 0 : 2) + (sameServer ? 1 : 0);
    }

    /**
     * Dials again one connection that shares its worker with another. The kernel picks a shared port's worker at
     * random, and after a restart the first worker to listen gets every connection.
     */
    void spread() {
        if (connections.size() == 1 || !spreading.isDue()) {
            return;
        }
        Set<Map.Entry<String, Long>> taken = new HashSet<>();
        int first = ThreadLocalRandom.current().nextInt(connections.size());
        for (int i = 0; i < connections.size(); i++) {
            Connection connection = connections.get((first + i) % connections.size());
            long worker = connection.worker();
            if (worker != 0
                    && connection.health() == Health.READY
                    && !taken.add(Map.entry(connection.address(), worker))) {
                connection.redial();
                return;
            }
        }
    }

    List<Map<String, Object>> stats() {
        return connections.stream().map(Connection::stats).toList();
    }

    @Override
    public void close() {
        connections.forEach(Connection::close);
    }
}
