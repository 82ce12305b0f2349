package org.rerankserver.plugin.features;

import com.google.protobuf.ByteString;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;

/** A little-endian byte array that grows. */
final class Packer {
    private ByteBuffer buffer = ByteBuffer.allocate(256).order(ByteOrder.LITTLE_ENDIAN);

    void putInt(int value) {
        room(Integer.BYTES).putInt(value);
    }

    void putFloat(float value) {
        room(Float.BYTES).putFloat(value);
    }

    void putDouble(double value) {
        room(Double.BYTES).putDouble(value);
    }

    void put(byte[] bytes) {
        room(bytes.length).put(bytes);
    }

    void put(Packer other) {
        room(other.buffer.position()).put(other.buffer.array(), 0, other.buffer.position());
    }

    /** Moves the next {@code length} bytes of {@code source} here. */
    void take(ByteBuffer source, int length) {
        room(length).put(source.array(), source.position(), length);
        source.position(source.position() + length);
    }

    void clear() {
        buffer.clear();
    }

    byte[] toArray() {
        return Arrays.copyOf(buffer.array(), buffer.position());
    }

    ByteString toByteString() {
        return ByteString.copyFrom(buffer.array(), 0, buffer.position());
    }

    private ByteBuffer room(int length) {
        if (buffer.remaining() < length) {
            int capacity = Math.max(2 * buffer.capacity(), buffer.position() + length);
            buffer =
                    ByteBuffer.allocate(capacity).order(ByteOrder.LITTLE_ENDIAN).put(buffer.flip());
        }
        return buffer;
    }
}
