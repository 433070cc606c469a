package peer;

import java.io.IOException;
import java.lang.reflect.Array;
import java.lang.reflect.Proxy;
import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.shade.jackson.databind.JsonNode;

/** Java values to JSON and back. What has no JSON form stays here, and goes by a number. */
final class Values {
    static final int UNFIT = 1000;
    private static final List<Class<?>> WHOLE = List.of(int.class, Integer.class, long.class, Long.class, Number.class, double.class);
    private static final List<Class<?>> REAL = List.of(double.class, Double.class, Number.class, float.class);

    private final Bridge bridge;
    private final List<Object> objects = new ArrayList<>();

    Values(Bridge bridge) {
        this.bridge = bridge;
    }

    Object object(int number) {
        return objects.get(number);
    }

    /** How badly a value fits a parameter. */
    int cost(JsonNode value, Class<?> type) {
        if (value.isNumber()) {
            int place = (value.isIntegralNumber() ? WHOLE : REAL).indexOf(type);
            return place < 0 ? UNFIT : place;
        }
        if (value.isArray()) {
            int worst = type.isArray() ? 0 : type.isAssignableFrom(List.class) ? 9 : UNFIT;
            for (JsonNode item : value) {
                worst = type.isArray() ? Math.max(worst, cost(item, type.getComponentType())) : worst;
            }
            return worst;
        }
        boolean fits = value.isNull() ? !type.isPrimitive() && type != String.class && !type.isArray()
                : value.isBoolean() ? type == boolean.class
                : value.isTextual() ? type == String.class || type == char.class || constant(type, value) != null
                : value.has("object") ? type.isInstance(object(value.get("object").asInt()))
                : value.has("dtype") ? type == INDArray.class
                : value.has("bytes") ? type == ByteBuffer.class
                : value.has("map") ? type == Map.class
                : type.isInterface();
        return fits ? 0 : UNFIT;
    }

    Object decode(JsonNode value, Class<?> type) throws IOException {
        if (value.isNull()) {
            return null;
        } else if (value.isBoolean()) {
            return value.asBoolean();
        } else if (value.isNumber()) {
            return number(value, type);
        } else if (value.isTextual()) {
            return type.isEnum() ? constant(type, value) : type == char.class ? (Object) value.asText().charAt(0) : value.asText();
        } else if (value.isArray()) {
            Class<?> itemType = type.isArray() ? type.getComponentType() : Object.class;
            Object items = Array.newInstance(itemType, value.size());
            for (int i = 0; i < value.size(); i++) {
                Array.set(items, i, decode(value.get(i), itemType));
            }
            return type.isArray() ? items : new ArrayList<>(Arrays.asList((Object[]) items));
        } else if (value.has("object")) {
            return object(value.get("object").asInt());
        } else if (value.has("dtype")) {
            return tensor(value);
        } else if (value.has("bytes")) {
            return ByteBuffer.wrap(value.get("bytes").binaryValue());
        } else if (value.has("map")) {
            Map<String, Object> map = new LinkedHashMap<>();
            for (JsonNode pair : value.get("map")) {
                map.put(pair.get(0).asText(), decode(pair.get(1), Object.class));
            }
            return map;
        }
        return Proxy.newProxyInstance(type.getClassLoader(), new Class<?>[] {type},
                (self, method, arguments) -> decode(bridge.callBack(value.get("function").asInt(), arguments), method.getReturnType()));
    }

    Object encode(Object value) {
        if (value == null || value instanceof Number || value instanceof Boolean || value instanceof String) {
            return value;
        } else if (value instanceof Enum) {
            return ((Enum<?>) value).name();
        } else if (value instanceof INDArray) {
            return describe((INDArray) value);
        } else if (value instanceof ByteBuffer) {
            byte[] bytes = new byte[((ByteBuffer) value).remaining()];
            ((ByteBuffer) value).duplicate().get(bytes);
            return Map.of("bytes", bytes);
        } else if (value instanceof Map) {
            List<Object> pairs = new ArrayList<>();
            ((Map<?, ?>) value).forEach((key, item) -> pairs.add(Arrays.asList(key, encode(item))));
            return Map.of("map", pairs);
        } else if (value instanceof Collection) {
            return encode(((Collection<?>) value).toArray());
        } else if (value.getClass().isArray()) {
            List<Object> items = new ArrayList<>();
            for (int i = 0; i < Array.getLength(value); i++) {
                items.add(encode(Array.get(value, i)));
            }
            return items;
        }
        objects.add(value);
        return Map.of("object", objects.size() - 1);
    }

    private static Object number(JsonNode value, Class<?> type) {
        if (type == long.class || type == Long.class) {
            return value.asLong();
        } else if (type == float.class) {
            return (float) value.asDouble();
        }
        return value.isIntegralNumber() && type != double.class ? (Object) value.asInt() : (Object) value.asDouble();
    }

    private static Object constant(Class<?> type, JsonNode name) {
        for (Object constant : type.isEnum() ? type.getEnumConstants() : new Object[0]) {
            if (((Enum<?>) constant).name().equals(name.asText())) {
                return constant;
            }
        }
        return null;
    }

    /** Elements travel as big-endian doubles or longs, in C order. */
    private INDArray tensor(JsonNode value) throws IOException {
        DataType dtype = DataType.valueOf(value.get("dtype").asText());
        long[] shape = (long[]) decode(value.get("shape"), long[].class);
        ByteBuffer data = ByteBuffer.wrap(value.get("data").binaryValue());
        double[] reals = new double[data.remaining() / 8];
        long[] wholes = new long[reals.length];
        if (reals.length == 0) {
            return Nd4j.create(dtype, shape);
        }
        data.asDoubleBuffer().get(reals);
        data.asLongBuffer().get(wholes);
        return (dtype.isFPType() ? Nd4j.createFromArray(reals) : Nd4j.createFromArray(wholes)).castTo(dtype).reshape(shape).dup();
    }

    private static Object describe(INDArray array) {
        boolean real = array.dataType().isFPType();
        int count = array.isEmpty() ? 0 : (int) array.length();
        ByteBuffer data = ByteBuffer.allocate(8 * count);
        if (count > 0) {
            INDArray flat = array.castTo(real ? DataType.DOUBLE : DataType.LONG).dup('c');
            for (int i = 0; i < count; i++) {
                data.putLong(real ? Double.doubleToRawLongBits(flat.data().getDouble(i)) : flat.data().getLong(i));
            }
        }
        return Map.of("dtype", array.dataType().name(), "shape", array.shape(), "data", data.array());
    }
}
