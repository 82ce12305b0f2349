package org.rerankserver.plugin.rpc;

import com.google.common.net.HostAndPort;
import java.util.Arrays;
import java.util.List;
import java.util.function.Function;
import org.opensearch.common.settings.Setting;
import org.opensearch.common.settings.Setting.AffixSetting;
import org.opensearch.common.settings.Setting.Property;
import org.opensearch.common.settings.Settings;

/** The dynamic settings under one server's name. {@code connections} counts for each address. */
record ServerSettings(List<HostAndPort> addresses, int connections, int maxInFlight, boolean tls) {
    static final String PREFIX = "grpc_rerank.servers.";
    static final String DEFAULT_ADDRESS = "127.0.0.1:50051";

    static final AffixSetting<String> ADDRESS = named(
            "address",
            key -> new Setting<>(key, "", value -> checked(key, value), Property.NodeScope, Property.Dynamic));
    private static final AffixSetting<Integer> CONNECTIONS =
            named("connections", key -> Setting.intSetting(key, 1, 1, 1024, Property.NodeScope, Property.Dynamic));
    private static final AffixSetting<Integer> MAX_IN_FLIGHT =
            named("max_in_flight", key -> Setting.intSetting(key, 256, 1, Property.NodeScope, Property.Dynamic));
    private static final AffixSetting<Boolean> TLS =
            named("tls", key -> Setting.boolSetting(key, false, Property.NodeScope, Property.Dynamic));

    static final List<AffixSetting<?>> ALL = List.of(ADDRESS, CONNECTIONS, MAX_IN_FLIGHT, TLS);

    static <T> AffixSetting<T> named(String suffix, Function<String, Setting<T>> setting) {
        return Setting.affixKeySetting(PREFIX, suffix, setting);
    }

    static ServerSettings read(String name, Settings settings) {
        String address = ADDRESS.getConcreteSettingForNamespace(name).get(settings);
        return new ServerSettings(
                parse(address.isEmpty() && name.equals(Servers.DEFAULT_NAME) ? DEFAULT_ADDRESS : address),
                CONNECTIONS.getConcreteSettingForNamespace(name).get(settings),
                MAX_IN_FLIGHT.getConcreteSettingForNamespace(name).get(settings),
                TLS.getConcreteSettingForNamespace(name).get(settings));
    }

    private static List<HostAndPort> parse(String list) {
        return list.isEmpty()
                ? List.of()
                : Arrays.stream(list.split(",", -1))
                        .map(address -> HostAndPort.fromString(address.strip()))
                        .distinct()
                        .toList();
    }

    private static String checked(String key, String list) {
        try {
            if (parse(list).stream()
                    .allMatch(address -> address.getHost().matches("[\\w.:-]+") && address.getPortOrDefault(0) > 0)) {
                return list;
            }
        } catch (IllegalArgumentException malformed) {
            // reported below
        }
        throw new IllegalArgumentException(key + " is [" + list + "]; expected host:port, such as " + DEFAULT_ADDRESS
                + ", or several with commas between them");
    }
}
