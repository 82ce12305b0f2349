package org.rerankserver.plugin.features;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.opensearch.common.document.DocumentField;
import org.opensearch.search.SearchHit;
import org.rerankserver.api.v1.Field;
import org.rerankserver.api.v1.RerankRequest;
import org.rerankserver.plugin.search.Reason;
import org.rerankserver.plugin.search.RerankFailure;

/** Turns the rows that {@link FeatureFetchPhase} left on hits into the columns of a request. */
public final class Candidates {
    private Candidates() {}

    public static void addTo(RerankRequest.Builder request, FeaturePlan plan, List<SearchHit> hits) {
        Packer scores = new Packer();
        for (SearchHit hit : hits) {
            request.addIds(hit.getId());
            scores.putFloat(hit.getScore());
        }
        request.setFirstStageScores(scores.toByteString());
        if (plan.isEmpty()) {
            return;
        }
        List<ByteBuffer> rows = hits.stream().map(Candidates::row).toList();
        Packer matrix = new Packer();
        for (ByteBuffer row : rows) {
            matrix.take(row, plan.columns.size() * Float.BYTES);
        }
        request.addAllColumns(plan.columns).setMatrix(matrix.toByteString());
        for (FieldSpec spec : plan.fields) {
            request.addFields(takeField(spec, rows));
        }
    }

    private static ByteBuffer row(SearchHit hit) {
        DocumentField field = hit.field(FeatureFetchPhase.FIELD);
        Object value = field == null ? "a hit came without its features" : field.getValue();
        if (value instanceof byte[] row) {
            return ByteBuffer.wrap(row).order(ByteOrder.LITTLE_ENDIAN);
        }
        throw new RerankFailure(Reason.Code.FEATURE_ERROR, String.valueOf(value));
    }

    private static Field takeField(FieldSpec spec, List<ByteBuffer> rows) {
        Field.Builder field = Field.newBuilder().setPath(spec.path()).setKind(spec.kind());
        Packer counts = new Packer();
        Packer numbers = new Packer();
        for (ByteBuffer row : rows) {
            int count = row.getInt();
            counts.putInt(count);
            if (spec.kind() != Field.Kind.KIND_TEXT) {
                numbers.take(row, count * Double.BYTES);
                continue;
            }
            for (int i = 0; i < count; i++) {
                int length = row.getInt();
                field.addTexts(new String(row.array(), row.position(), length, StandardCharsets.UTF_8));
                row.position(row.position() + length);
            }
        }
        return field.setCounts(counts.toByteString())
                .setNumbers(numbers.toByteString())
                .build();
    }
}
