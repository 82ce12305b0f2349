package org.rerankserver.plugin.search;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.xcontent.XContentBuilder;
import org.opensearch.search.SearchExtBuilder;

class UbiParamsTest {
    /** Behaves as the UBI plugin's block does: it writes bare fields, and makes up its id when it is serialized. */
    private static final class StandIn extends SearchExtBuilder {
        private String queryId;

        StandIn(String queryId) {
            this.queryId = queryId;
        }

        @Override
        public String getWriteableName() {
            return "ubi";
        }

        @Override
        public void writeTo(StreamOutput out) {
            queryId = queryId == null ? "made-up" : queryId;
        }

        @Override
        public XContentBuilder toXContent(XContentBuilder builder, Params params) throws IOException {
            return builder.field("query_id", queryId).field("client_id", "browser-5");
        }

        @Override
        public int hashCode() {
            return 0;
        }

        @Override
        public boolean equals(Object other) {
            return this == other;
        }
    }

    private static List<String> ids(String queryId, String userId, SearchExtBuilder... exts) {
        var params = new RerankParams("x", userId, Map.of(), queryId, RerankParams.Choice.NONE, 0)
                .withIds(UbiParams.in(List.of(exts)));
        return List.of(params.queryId(), params.userId());
    }

    @Test
    void ubisIdsStandInForAbsentOnes() {
        assertEquals(List.of("q-77", "browser-5"), ids("", "", new StandIn("q-77")));
        assertEquals(List.of("made-up", "u1"), ids("", "u1", new StandIn(null)));
        assertEquals(List.of("own", "u1"), ids("own", "u1", new StandIn("q-77")));
        assertEquals(36, ids("", "").getFirst().length());
    }
}
