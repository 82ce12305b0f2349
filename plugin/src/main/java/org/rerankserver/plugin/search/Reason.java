package org.rerankserver.plugin.search;

import java.util.Locale;

/** Why a search was not reranked. Searchers read it, so the detail never holds a server's address. */
public record Reason(Code code, String detail) {
    private static final int MAX_DETAIL_LENGTH = 1000;

    /** Callers match on these names. */
    public enum Code {
        // The search is of a kind that passes through.
        SORTED,
        SCROLL,
        SEARCH_AFTER,
        SIZE_ZERO,
        BEYOND_WINDOW,
        DFS,
        NO_IDS,
        // Something failed.
        FEATURE_ERROR,
        FEATURE_MISMATCH,
        UNKNOWN_MODEL,
        BAD_REQUEST,
        UNAVAILABLE,
        OVERLOADED,
        UNAUTHENTICATED,
        DEADLINE_EXCEEDED,
        SERVER_ERROR,
        BAD_REPLY,
        PLUGIN_ERROR;

        public boolean isFailure() {
            return compareTo(FEATURE_ERROR) >= 0;
        }

        public String label() {
            return name().toLowerCase(Locale.ROOT);
        }
    }

    public Reason {
        if (detail.length() > MAX_DETAIL_LENGTH) {
            detail = detail.substring(0, MAX_DETAIL_LENGTH) + "...";
        }
    }

    @Override
    public String toString() {
        return code.label() + ": " + detail;
    }
}
