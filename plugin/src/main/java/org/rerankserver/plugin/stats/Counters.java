package org.rerankserver.plugin.stats;

import java.util.EnumMap;
import java.util.Map;
import java.util.TreeMap;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.LongAdder;
import org.rerankserver.plugin.search.Reason.Code;

/** What became of the searches that this node coordinated. OpenSearch's own statistics see no fallback. */
public final class Counters {
    private final LongAdder reranked = new LongAdder();
    private final LongAdder rerankNanos = new LongAdder();
    private final Map<Code, LongAdder> notReranked = new EnumMap<>(Code.class);

    public Counters() {
        for (Code code : Code.values()) {
            notReranked.put(code, new LongAdder());
        }
    }

    public void reranked(long nanos) {
        reranked.increment();
        rerankNanos.add(nanos);
    }

    public void notReranked(Code code) {
        notReranked.get(code).increment();
    }

    /** Lists every reason, so that a monitor sees a count rise from 0. */
    public Map<String, Object> stats() {
        Map<String, Long> passed = new TreeMap<>();
        Map<String, Long> failed = new TreeMap<>();
        notReranked.forEach((code, count) -> (code.isFailure() ? failed : passed).put(code.label(), count.sum()));
        return Map.of(
                "reranked",
                reranked.sum(),
                "rerank_time_in_millis",
                TimeUnit.NANOSECONDS.toMillis(rerankNanos.sum()),
                "passed_through",
                passed,
                "fell_back",
                failed);
    }
}
