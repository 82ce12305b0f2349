package org.rerankserver.plugin.features;

import java.io.IOException;
import org.opensearch.core.common.io.stream.StreamInput;
import org.opensearch.core.common.io.stream.StreamOutput;
import org.opensearch.core.common.io.stream.Writeable;
import org.rerankserver.api.v1.Field;

/** A document field that the server needs, and how to read it. */
public record FieldSpec(String path, Field.Kind kind) implements Writeable {
    FieldSpec(StreamInput in) throws IOException {
        this(in.readString(), Field.Kind.forNumber(in.readVInt()));
    }

    public static FieldSpec of(String path, String kind) {
        return new FieldSpec(
                path,
                switch (kind) {
                    case "number" -> Field.Kind.KIND_NUMBER;
                    case "date" -> Field.Kind.KIND_DATE;
                    case "text" -> Field.Kind.KIND_TEXT;
                    default ->
                        throw new IllegalArgumentException(
                                "field [" + path + "] has the kind [" + kind + "]. Choose from: number, date, text.");
                });
    }

    @Override
    public void writeTo(StreamOutput out) throws IOException {
        out.writeString(path);
        out.writeVInt(kind.getNumber());
    }
}
