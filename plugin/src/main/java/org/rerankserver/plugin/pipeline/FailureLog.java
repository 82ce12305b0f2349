package org.rerankserver.plugin.pipeline;

import com.google.common.base.Throwables;
import java.util.EnumMap;
import java.util.Map;
import java.util.concurrent.TimeUnit;
import org.apache.logging.log4j.LogManager;
import org.apache.logging.log4j.Logger;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;

/** Logs fallbacks, one line per reason code in ten seconds at most, so that an outage cannot flood the log. */
final class FailureLog {
    private static final Logger logger = LogManager.getLogger(FailureLog.class);
    private static final long QUIET_NANOS = TimeUnit.SECONDS.toNanos(10);

    private final Map<Reason.Code, Long> lastLogged = new EnumMap<>(Reason.Code.class);
    private final long[] unlogged = new long[Reason.Code.values().length];

    void add(String queryId, RerankFailure failure) {
        Reason reason = failure.reason();
        long count = countIfDue(reason.code(), System.nanoTime());
        if (count > 0) {
            String line = "kept the engine's order for query [" + queryId + "], " + count
                    + " such since the last line: " + reason
                    + (failure.getCause() == null ? "" : " (" + causes(failure.getCause()) + ")");
            // Searchers write part of this line, and must not be able to start another.
            logger.warn(line.replaceAll("\\p{Cntrl}", " "), reason.code() == Reason.Code.PLUGIN_ERROR ? failure : null);
        }
    }

    /** gRPC says only "io exception" of a bad certificate or a refused connection. */
    private static String causes(Throwable error) {
        Throwable root = Throwables.getRootCause(error);
        return root == error ? error.toString() : error + ": " + root;
    }

    /** Counts a failure. Returns how many a line would now stand for, or 0 if it is too soon for one. */
    synchronized long countIfDue(Reason.Code code, long nowNanos) {
        long count = ++unlogged[code.ordinal()];
        Long last = lastLogged.get(code);
        if (last != null && nowNanos - last < QUIET_NANOS) {
            return 0;
        }
        lastLogged.put(code, nowNanos);
        unlogged[code.ordinal()] = 0;
        return count;
    }
}
