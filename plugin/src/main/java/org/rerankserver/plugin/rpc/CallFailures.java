package org.rerankserver.plugin.rpc;

import com.google.common.base.Throwables;
import com.google.protobuf.InvalidProtocolBufferException;
import io.grpc.Status;
import java.io.IOException;
import java.util.Objects;
import java.util.concurrent.CompletionException;
import javax.net.ssl.SSLException;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.Reason.Code;
import org.rerankserver.plugin.search.RerankFailure;

/** Tells what a failed call means, and words it for the searcher. */
final class CallFailures {
    private CallFailures() {}

    /** Whether the worker went away, as opposed to refusing. An overloaded server is not asked twice. */
    static boolean lostItsWorker(Throwable error) {
        return switch (Status.fromThrowable(error).getCode()) {
            case UNAVAILABLE -> true;
            case CANCELLED -> !causedBy(error, InvalidProtocolBufferException.class);
            case UNKNOWN -> causedBy(error, IOException.class);
            // A server that stops abruptly resets its streams, and the client then names the frame's code.
            case INTERNAL -> String.valueOf(error.getMessage()).contains("HTTP/2 error code");
            default -> false;
        };
    }

    static RerankFailure explain(Throwable error, String server, int timeoutMs) {
        Throwable cause = error instanceof CompletionException ? error.getCause() : error;
        return cause instanceof RerankFailure known
                ? known
                : new RerankFailure(reason(cause, server, timeoutMs), cause);
    }

    private static Reason reason(Throwable error, String server, int timeoutMs) {
        if (causedBy(error, InvalidProtocolBufferException.class)) {
            return new Reason(Code.BAD_REPLY, "the reply is not a RerankResponse");
        }
        if (causedBy(error, SSLException.class)) {
            return new Reason(Code.UNAVAILABLE, "TLS with the rerank server failed; see the node's log");
        }
        if (lostItsWorker(error)) {
            return new Reason(Code.UNAVAILABLE, "cannot reach the rerank server");
        }
        Status status = Status.fromThrowable(error);
        // Only for the statuses that gRPC never raises itself: its own descriptions name the address.
        String fromServer =
                Objects.toString(status.getDescription(), status.getCode().name());
        return switch (status.getCode()) {
            case FAILED_PRECONDITION -> new Reason(Code.FEATURE_MISMATCH, fromServer);
            case NOT_FOUND -> new Reason(Code.UNKNOWN_MODEL, fromServer);
            case INVALID_ARGUMENT -> new Reason(Code.BAD_REQUEST, fromServer);
            case DEADLINE_EXCEEDED -> new Reason(Code.DEADLINE_EXCEEDED, "no reply within " + timeoutMs + " ms");
            // gRPC gives a message past its size limit this status too.
            case RESOURCE_EXHAUSTED ->
                fromServer.contains("larger than max") || fromServer.contains("exceeds maximum size")
                        ? new Reason(Code.SERVER_ERROR, "the message is too large; lower the window")
                        : new Reason(Code.OVERLOADED, "the rerank server's queue is full");
            case UNAUTHENTICATED, PERMISSION_DENIED ->
                new Reason(
                        Code.UNAUTHENTICATED,
                        "the rerank server wants its token in the keystore's [" + ServerSettings.PREFIX + server
                                + ".token]");
            default ->
                new Reason(Code.SERVER_ERROR, "the call ended with " + status.getCode() + "; see the node's log");
        };
    }

    private static boolean causedBy(Throwable error, Class<?> kind) {
        return Throwables.getCausalChain(error).stream().anyMatch(kind::isInstance);
    }
}
