package org.rerankserver.plugin.features;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.nio.ByteOrder;
import java.nio.DoubleBuffer;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.opensearch.common.document.DocumentField;
import org.opensearch.common.xcontent.XContentFactory;
import org.opensearch.core.common.bytes.BytesArray;
import org.opensearch.core.common.bytes.BytesReference;
import org.opensearch.search.SearchHit;
import org.rerankserver.api.v1.Field;
import org.rerankserver.api.v1.RerankRequest;

class SourceReaderTest {
    /** Goes the whole way, from sources through rows to a request's field. */
    private static Field read(String path, String kind, BytesReference... sources) throws IOException {
        List<FieldSpec> specs = List.of(FieldSpec.of(path, kind));
        SourceReader reader = new SourceReader(specs, name -> null, Set::of);
        List<SearchHit> hits = new ArrayList<>();
        for (BytesReference source : sources) {
            Packer row = new Packer();
            reader.read(source, row);
            SearchHit hit = new SearchHit(0, "id", null, null);
            hit.setDocumentField(FeatureFetchPhase.FIELD, new DocumentField("row", List.of(row.toArray())));
            hits.add(hit);
        }
        RerankRequest.Builder request = RerankRequest.newBuilder();
        Candidates.addTo(request, new FeaturePlan(List.of(), List.of(), specs), hits);
        return request.getFields(0);
    }

    private static BytesReference json(String text) {
        return new BytesArray(text.replace('\'', '"'));
    }

    private static List<Double> numbers(Field field) {
        DoubleBuffer values = field.getNumbers()
                .asReadOnlyByteBuffer()
                .order(ByteOrder.LITTLE_ENDIAN)
                .asDoubleBuffer();
        return IntStream.range(0, values.limit()).mapToObj(values::get).toList();
    }

    @Test
    void aPathMatchesEverySpellingOfItsDots() throws IOException {
        var source = json(
                "{'a': {'b': {'c': 1}, 'b.c': 2}, 'a.b': [{'c': [3, [4]]}], 'a.b.c': 5, 'c': 6, 'x': {'a.b.c': 7}}");
        assertEquals(List.of(1.0, 2.0, 3.0, 4.0, 5.0), numbers(read("a.b.c", "number", source)));
    }

    @Test
    void onlyFiniteNumbersAndBooleansAreNumbers() throws IOException {
        var source =
                json("{'n': [-1.5, ' 2e3 ', '.5', true, false, null, '', '3d', '0x1p3', 'NaN', '1e999', {'n': 1}]}");
        assertEquals(List.of(-1.5, 2000.0, 0.5, 1.0, 0.0), numbers(read("n", "number", source)));
    }

    @Test
    void anUnmappedDateIsIsoOrMillis() throws IOException {
        var source = json("{'d': ['1970-01-02', 2020, '1700000000000', '1970-13-45', true]}");
        assertEquals(List.of(86_400_000.0, 2020.0, 1.7e12), numbers(read("d", "date", source)));
    }

    @Test
    void countsTellTheDocumentsApart() throws IOException {
        String longText = "é".repeat(1000);
        Field field = read("t", "text", json("{'t': ['" + longText + "', 1.50]}"), json("{}"), json("{'t': ''}"));
        int[] counts = new int[3];
        field.getCounts()
                .asReadOnlyByteBuffer()
                .order(ByteOrder.LITTLE_ENDIAN)
                .asIntBuffer()
                .get(counts);
        assertEquals(List.of(longText, "1.50", ""), field.getTextsList());
        assertEquals(List.of(2, 0, 1), IntStream.of(counts).boxed().toList());
    }

    @Test
    void readsABinarySource() throws IOException {
        var smile = XContentFactory.smileBuilder().startObject().field("n", 7).endObject();
        assertEquals(List.of(7.0), numbers(read("n", "number", BytesReference.bytes(smile))));
    }
}
