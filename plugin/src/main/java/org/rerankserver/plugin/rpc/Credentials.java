package org.rerankserver.plugin.rpc;

import io.grpc.Metadata;
import io.grpc.netty.shaded.io.grpc.netty.NettyChannelBuilder;
import io.grpc.netty.shaded.io.netty.handler.ssl.ApplicationProtocolConfig;
import io.grpc.netty.shaded.io.netty.handler.ssl.ApplicationProtocolConfig.Protocol;
import io.grpc.netty.shaded.io.netty.handler.ssl.ApplicationProtocolConfig.SelectedListenerFailureBehavior;
import io.grpc.netty.shaded.io.netty.handler.ssl.ApplicationProtocolConfig.SelectorFailureBehavior;
import io.grpc.netty.shaded.io.netty.handler.ssl.SslContext;
import io.grpc.netty.shaded.io.netty.handler.ssl.SslContextBuilder;
import io.grpc.netty.shaded.io.netty.handler.ssl.SslProvider;
import io.grpc.stub.MetadataUtils;
import java.io.IOException;
import java.io.InputStream;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import java.util.stream.Collectors;
import javax.net.ssl.SSLException;
import org.opensearch.common.settings.SecureSetting;
import org.opensearch.common.settings.Setting;
import org.opensearch.common.settings.Setting.AffixSetting;
import org.opensearch.common.settings.Settings;
import org.opensearch.core.common.settings.SecureString;

/** What the keystore holds under one server's name. Errors name the entry, and never quote it or a parser. */
final class Credentials {
    static final Credentials NONE = new Credentials(null, null);

    private static final AffixSetting<SecureString> TOKEN =
            ServerSettings.named("token", key -> SecureSetting.secureString(key, null));
    private static final AffixSetting<InputStream> CA = file("tls_ca");
    private static final AffixSetting<InputStream> CERT = file("tls_cert");
    private static final AffixSetting<InputStream> KEY = file("tls_key");

    static final List<AffixSetting<?>> ALL = List.of(TOKEN, CA, CERT, KEY);

    private final String token;
    private final SslContext tls;

    private Credentials(String token, SslContext tls) {
        this.token = token;
        this.tls = tls;
    }

    private static AffixSetting<InputStream> file(String suffix) {
        return ServerSettings.named(suffix, key -> SecureSetting.secureFile(key, null));
    }

    static Set<String> namesIn(Settings keystore) {
        return ALL.stream()
                .flatMap(entry -> entry.getNamespaces(keystore).stream())
                .collect(Collectors.toSet());
    }

    /** The keystore is open only while the node starts, and during a reload. */
    static Credentials read(String name, Settings keystore) {
        return new Credentials(
                readToken(TOKEN.getConcreteSettingForNamespace(name), keystore), readTls(name, keystore));
    }

    private static String readToken(Setting<SecureString> entry, Settings keystore) {
        if (!entry.exists(keystore)) {
            return null;
        }
        String token = entry.get(keystore).toString().strip();
        if (!token.matches("[!-~]+")) {
            throw unusable(entry, "ASCII characters, without spaces");
        }
        return token;
    }

    private static SslContext readTls(String name, Settings keystore) {
        Setting<InputStream> ca = CA.getConcreteSettingForNamespace(name);
        Setting<InputStream> cert = CERT.getConcreteSettingForNamespace(name);
        Setting<InputStream> key = KEY.getConcreteSettingForNamespace(name);
        boolean mutual = cert.exists(keystore) || key.exists(keystore);
        if (!mutual && !ca.exists(keystore)) {
            return null;
        }
        SslContextBuilder builder = tlsBuilder();
        if (ca.exists(keystore)) {
            try (InputStream pem = ca.get(keystore)) {
                builder.trustManager(pem);
            } catch (IOException | RuntimeException e) {
                throw unusable(ca, "certificates as PEM");
            }
        }
        try (InputStream certPem = cert.get(keystore);
                InputStream keyPem = key.get(keystore)) {
            if (mutual) {
                builder.keyManager(Objects.requireNonNull(certPem), Objects.requireNonNull(keyPem));
            }
            return builder.build();
        } catch (IOException | RuntimeException e) {
            throw unusable(
                    key,
                    "the PEM key of the certificate in [" + cert.getKey()
                            + "], as `openssl pkcs8 -topk8 -nocrypt` writes it");
        }
    }

    private static IllegalArgumentException unusable(Setting<?> entry, String expected) {
        return new IllegalArgumentException("the keystore's [" + entry.getKey() + "] must hold " + expected);
    }

    /** The JDK's own TLS, set up by hand: 2.19 forbids a native library, and the search for one that gRPC makes. */
    private static SslContextBuilder tlsBuilder() {
        return SslContextBuilder.forClient()
                .sslProvider(SslProvider.JDK)
                .applicationProtocolConfig(new ApplicationProtocolConfig(
                        Protocol.ALPN,
                        SelectorFailureBehavior.NO_ADVERTISE,
                        SelectedListenerFailureBehavior.ACCEPT,
                        "h2"));
    }

    /** A certificate in the keystore turns TLS on, and no dynamic setting can turn it off. */
    NettyChannelBuilder applyTo(NettyChannelBuilder channel, boolean wantsTls) {
        if (token != null) {
            Metadata headers = new Metadata();
            headers.put(Metadata.Key.of("authorization", Metadata.ASCII_STRING_MARSHALLER), "Bearer " + token);
            channel.intercept(MetadataUtils.newAttachHeadersInterceptor(headers));
        }
        if (tls == null && !wantsTls) {
            return channel.usePlaintext();
        }
        try {
            return channel.sslContext(tls == null ? tlsBuilder().build() : tls);
        } catch (SSLException e) {
            throw new IllegalArgumentException("the JVM's trust store cannot be used", e);
        }
    }
}
