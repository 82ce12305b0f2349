package org.rerankserver.plugin.rpc;

import com.google.common.base.Throwables;
import com.google.protobuf.InvalidProtocolBufferException;
import io.grpc.Status;
import java.util.Objects;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.Reason.Code;
import org.rerankserver.plugin.search.RerankFailure;

/** Words a failed call for the searcher. */
final class CallFailures {
    private CallFailures() {}

    static RerankFailure explain(Throwable error, int timeoutMs) {
        return new RerankFailure(reason(error, timeoutMs), error);
    }

    private static Reason reason(Throwable error, int timeoutMs) {
        if (Throwables.getCausalChain(error).stream().anyMatch(InvalidProtocolBufferException.class::isInstance)) {
            return new Reason(Code.BAD_REPLY, "the reply is not a RerankResponse");
        }
        Status status = Status.fromThrowable(error);
        // Only for the statuses that gRPC never raises itself: its own descriptions name the address.
        String fromServer =
                Objects.toString(status.getDescription(), status.getCode().name());
        return switch (status.getCode()) {
            case FAILED_PRECONDITION -> new Reason(Code.FEATURE_MISMATCH, fromServer);
            case NOT_FOUND -> new Reason(Code.UNKNOWN_MODEL, fromServer);
            case INVALID_ARGUMENT -> new Reason(Code.SERVER_ERROR, fromServer);
            case UNAVAILABLE -> new Reason(Code.UNAVAILABLE, "cannot reach the rerank server");
            case DEADLINE_EXCEEDED -> new Reason(Code.DEADLINE_EXCEEDED, "no reply within " + timeoutMs + " ms");
            default ->
                new Reason(Code.SERVER_ERROR, "the call ended with " + status.getCode() + "; see the node's log");
        };
    }
}
