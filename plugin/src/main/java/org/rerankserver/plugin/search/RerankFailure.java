package org.rerankserver.plugin.search;

/** A failure that a search survives by keeping the engine's order. Feature logging reports it as a 400. */
public final class RerankFailure extends IllegalArgumentException {
    private final transient Reason reason;

    public RerankFailure(Reason.Code code, String detail) {
        this(new Reason(code, detail), null);
    }

    public RerankFailure(Reason reason, Throwable cause) {
        super(reason.toString(), cause);
        this.reason = reason;
    }

    public Reason reason() {
        return reason;
    }
}
