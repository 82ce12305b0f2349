import java.io.ByteArrayInputStream;
import java.io.File;
import java.io.FileOutputStream;
import java.security.KeyStore;
import java.security.cert.CertificateException;
import java.security.cert.CertificateFactory;
import java.util.Base64;

/** Writes to args[0] a store of this JDK's authorities and those on standard input, one a line in base64. */
class TrustStore {
    public static void main(String[] args) throws Exception {
        var own = new File(System.getProperty("java.home"), "lib/security/cacerts");
        var trusted = KeyStore.getInstance(own, (char[]) null);
        var store = KeyStore.getInstance("JKS");
        store.load(null, null);
        for (String alias : java.util.Collections.list(trusted.aliases())) {
            store.setCertificateEntry(alias, trusted.getCertificate(alias));
        }
        var factory = CertificateFactory.getInstance("X.509");
        for (String line : new String(System.in.readAllBytes()).lines().toList()) {
            try {
                var der = new ByteArrayInputStream(Base64.getDecoder().decode(line));
                store.setCertificateEntry("machine-" + store.size(), factory.generateCertificate(der));
            } catch (CertificateException unusable) {
                // One that Java cannot read could not vouch for a server either.
            }
        }
        try (var out = new FileOutputStream(args[0])) {
            store.store(out, new char[0]);
        }
    }
}
