package org.rerankserver.plugin.features;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;

import java.io.IOException;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.opensearch.common.xcontent.XContentHelper;
import org.opensearch.common.xcontent.json.JsonXContent;
import org.rerankserver.plugin.search.RerankParams;

class QueryTemplateTest {
    private static Object render(Object value, String query) throws IOException {
        var params = new RerankParams(query, "u1", Map.of("a.b", "mobile"), "q", RerankParams.Choice.NONE, 1234);
        String json = new QueryTemplate(Map.of("key", value))
                .render(name -> QueryTemplate.valueOf(name, params))
                .utf8ToString();
        return XContentHelper.convertToMap(JsonXContent.jsonXContent, json, true)
                .get("key");
    }

    @Test
    void fillsEveryKindOfPlaceholder() throws IOException {
        assertEquals("<x|u1|1234|mobile>", render("<{{query}}|{{ user_id }}|{{now }}|{{context.a.b}}>", "x"));
    }

    @Test
    void reachesIntoListsAndKeepsOtherValues() throws IOException {
        assertEquals(
                Arrays.asList(Map.of("in", "x"), 2, 0.5, true, null, "{{ open"),
                render(Arrays.asList(Map.of("in", "{{query}}"), 2, 0.5, true, null, "{{ open"), "x"));
    }

    @ParameterizedTest
    @ValueSource(strings = {"", "\"}, \"more\": {\"", "back\\slash\\", "{{now}} {{nope}}", "$1 \n\u0000 外星"})
    void aSearchersTextStaysText(String query) throws IOException {
        assertEquals(List.of(query + " 1234"), render(List.of("{{query}} {{now}}"), query));
    }

    @ParameterizedTest
    @ValueSource(strings = {"{{qeury}}", "{{}}", "{{context.}}", "{{{query}}}", "{{#toJson}}query{{/toJson}}"})
    void refusesOtherPlaceholders(String text) {
        assertThrows(IllegalArgumentException.class, () -> new QueryTemplate(Map.of("key", text)));
    }

    @Test
    void refusesAPlaceholderInAKey() {
        assertThrows(IllegalArgumentException.class, () -> new QueryTemplate(Map.of("{{query}}", "x")));
    }
}
