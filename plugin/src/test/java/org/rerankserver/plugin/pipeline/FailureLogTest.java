package org.rerankserver.plugin.pipeline;

import static java.util.concurrent.TimeUnit.SECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;

import org.junit.jupiter.api.Test;
import org.rerankserver.plugin.search.Reason.Code;

class FailureLogTest {
    @Test
    void eachCodeGetsOneLineInTenSecondsWhichCountsTheRest() {
        FailureLog log = new FailureLog();
        assertEquals(1, log.countIfDue(Code.UNAVAILABLE, 0));
        assertEquals(0, log.countIfDue(Code.UNAVAILABLE, SECONDS.toNanos(1)));
        assertEquals(1, log.countIfDue(Code.BAD_REPLY, SECONDS.toNanos(2)));
        assertEquals(0, log.countIfDue(Code.UNAVAILABLE, SECONDS.toNanos(9)));
        assertEquals(3, log.countIfDue(Code.UNAVAILABLE, SECONDS.toNanos(10)));
    }
}
