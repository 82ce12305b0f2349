package org.rerankserver.plugin.features;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.time.DateTimeException;
import java.util.regex.Pattern;
import org.opensearch.common.time.DateFormatter;
import org.opensearch.common.time.DateFormatters;
import org.opensearch.core.xcontent.XContentParser;
import org.opensearch.core.xcontent.XContentParser.Token;
import org.opensearch.index.mapper.BooleanFieldMapper.BooleanFieldType;
import org.opensearch.index.mapper.DateFieldMapper.DateFieldType;
import org.opensearch.index.mapper.MappedFieldType;
import org.rerankserver.api.v1.Field;

/** Collects one field's values in one document. A value that is not of the field's kind is skipped. */
final class FieldValues {
    // Double.parseDouble alone would take "3d", "0x1p3" and "NaN".
    private static final Pattern DECIMAL = Pattern.compile("\\s*+[+-]?(\\d++\\.?\\d*+|\\.\\d++)([eE][+-]?\\d++)?\\s*+");
    private static final DateFormatter ISO_OR_MILLIS =
            DateFormatter.forPattern("strict_date_optional_time||epoch_millis");

    private final Field.Kind kind;
    private final MappedFieldType mapping;
    private final Packer values = new Packer();
    private int count;

    /** {@code mapping} is null for an unmapped field. */
    FieldValues(Field.Kind kind, MappedFieldType mapping) {
        this.kind = kind;
        this.mapping = mapping;
    }

    /** Adds the string, number or boolean that the parser is on. */
    void add(XContentParser parser) throws IOException {
        if (kind == Field.Kind.KIND_TEXT) {
            byte[] text = parser.text().getBytes(StandardCharsets.UTF_8);
            values.putInt(text.length);
            values.put(text);
            count++;
            return;
        }
        double value = kind == Field.Kind.KIND_DATE ? date(parser) : number(parser);
        if (Double.isFinite(value)) {
            values.putDouble(value);
            count++;
        }
    }

    void writeTo(Packer row) {
        row.putInt(count);
        row.put(values);
    }

    void clear() {
        count = 0;
        values.clear();
    }

    private double number(XContentParser parser) throws IOException {
        if (parser.currentToken() == Token.VALUE_NUMBER) {
            return parser.doubleValue();
        }
        String text = parser.text();
        // A boolean mapping also takes the strings "true" and "false".
        if (parser.currentToken() == Token.VALUE_BOOLEAN || mapping instanceof BooleanFieldType) {
            return text.equals("true") ? 1 : text.equals("false") ? 0 : Double.NaN;
        }
        return DECIMAL.matcher(text).matches() ? Double.parseDouble(text) : Double.NaN;
    }

    private double date(XContentParser parser) throws IOException {
        if (mapping instanceof DateFieldType date) {
            return millis(date.dateTimeFormatter(), parser.text());
        }
        return parser.currentToken() == Token.VALUE_NUMBER
                ? parser.doubleValue()
                : millis(ISO_OR_MILLIS, parser.text());
    }

    private static double millis(DateFormatter format, String text) {
        try {
            return DateFormatters.from(format.parse(text), format.locale())
                    .toInstant()
                    .toEpochMilli();
        } catch (IllegalArgumentException | DateTimeException | ArithmeticException malformed) {
            return Double.NaN;
        }
    }
}
