package org.rerankserver.plugin;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.Stream;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.MethodSource;
import org.opensearch.common.io.stream.BytesStreamOutput;
import org.opensearch.common.settings.Settings;
import org.opensearch.core.common.io.stream.NamedWriteableAwareStreamInput;
import org.opensearch.core.common.io.stream.NamedWriteableRegistry;
import org.opensearch.index.query.QueryBuilders;
import org.opensearch.search.SearchExtBuilder;
import org.opensearch.search.SearchModule;
import org.rerankserver.api.v1.RerankResponse;
import org.rerankserver.plugin.features.FeaturePlan;
import org.rerankserver.plugin.features.FieldSpec;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankParams;
import org.rerankserver.plugin.search.RerankReport;

/** A single node passes these by reference, so the tests on a real node never serialise them. */
class BetweenNodesTest {
    static Stream<SearchExtBuilder> exts() {
        return Stream.of(
                new RerankParams(
                        "alien",
                        "u1",
                        Map.of("device", "mobile"),
                        "q1",
                        new RerankParams.Choice("ltr", "a", Map.of("freshness", 0.5)),
                        -5),
                new FeaturePlan(
                        List.of("title@1"),
                        List.of(QueryBuilders.matchQuery("title", "alien")),
                        List.of(FieldSpec.of("released", "date"), FieldSpec.of("maker.name", "text"))),
                RerankReport.reranked(
                        "q1",
                        RerankResponse.newBuilder()
                                .setArm("a")
                                .setModel("ltr")
                                .putWeights("freshness", 0.5)
                                .addNotes("cut short")
                                .build(),
                        0.1f),
                RerankReport.notReranked("q1", new Reason(Reason.Code.SORTED, "why")));
    }

    @ParameterizedTest
    @MethodSource("exts")
    void everyExtSurvivesTheTransport(SearchExtBuilder ext) throws IOException {
        try (var plugin = new GrpcRerankPlugin();
                var out = new BytesStreamOutput()) {
            var entries = new ArrayList<>(new SearchModule(Settings.EMPTY, List.of(plugin)).getNamedWriteables());
            entries.addAll(plugin.getNamedWriteables());
            out.writeNamedWriteable(ext);
            var in = new NamedWriteableAwareStreamInput(out.bytes().streamInput(), new NamedWriteableRegistry(entries));
            assertEquals(ext, in.readNamedWriteable(SearchExtBuilder.class));
        }
    }
}
