package org.rerankserver.plugin.rpc;

import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicLong;

/** Lets searches do a chore now and then, so that an idle node does none. */
final class Throttle {
    private final long pauseNanos;
    private final AtomicLong last;

    Throttle(int pauseMs) {
        pauseNanos = TimeUnit.MILLISECONDS.toNanos(pauseMs);
        last = new AtomicLong(System.nanoTime() - pauseNanos);
    }

    /** Is true for one caller in each pause. */
    boolean isDue() {
        long before = last.get();
        long now = System.nanoTime();
        return now - before >= pauseNanos && last.compareAndSet(before, now);
    }
}
