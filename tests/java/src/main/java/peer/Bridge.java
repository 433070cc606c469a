package peer;

import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.reflect.Constructor;
import java.lang.reflect.Executable;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import org.nd4j.shade.jackson.databind.JsonNode;
import org.nd4j.shade.jackson.databind.ObjectMapper;

/**
 * Lets the Python tests call SameDiff: one JSON request a line on standard input, and one reply a line to the pipe
 * that the argument names. Standard output cannot carry the replies, since the native code prints to it.
 */
public final class Bridge {
    private final ObjectMapper json = new ObjectMapper();
    private final BufferedReader requests = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    private final Values values = new Values(this);
    private final PrintStream replies;

    private Bridge(String pipe) throws IOException {
        replies = new PrintStream(new FileOutputStream(pipe), true, StandardCharsets.UTF_8);
    }

    public static void main(String[] args) throws IOException {
        new Bridge(args[0]).serve();
        Runtime.getRuntime().halt(0);
    }

    /** Runs a Python function, which may make calls of its own before it answers. */
    JsonNode callBack(int function, Object[] arguments) throws IOException {
        reply(Map.of("function", function, "arguments", values.encode(arguments)));
        return serve();
    }

    private JsonNode serve() throws IOException {
        for (String line; (line = requests.readLine()) != null; ) {
            JsonNode request = json.readTree(line);
            if (request.has("returned")) {
                return request.get("returned");
            }
            try {
                reply(Map.of("result", Arrays.asList(values.encode(call(request)))));
            } catch (Throwable error) {
                StringBuilder text = new StringBuilder();
                for (Throwable cause = error; cause != null; cause = cause.getCause()) {
                    text.append(cause instanceof InvocationTargetException ? "" : cause + "\n");
                }
                reply(Map.of("error", text.toString()));
            }
        }
        return null;
    }

    private void reply(Object message) throws IOException {
        replies.println(json.writeValueAsString(message));
    }

    /** Calls the overload that fits the arguments best. */
    private Object call(JsonNode request) throws Exception {
        Object target = request.has("on") ? values.object(request.get("on").asInt()) : null;
        Class<?> type = target != null ? target.getClass() : Class.forName(request.get("class").asText());
        String name = request.get("method").asText();
        JsonNode arguments = request.get("arguments");
        List<Executable> fitting = new ArrayList<>();
        for (Executable one : name.equals("new") ? type.getConstructors() : type.getMethods()) {
            if ((one instanceof Constructor || one.getName().equals(name)) && cost(one, arguments) < Values.UNFIT) {
                fitting.add(one);
            }
        }
        Executable best = fitting.stream()
                .min(Comparator.<Executable>comparingInt(one -> cost(one, arguments)).thenComparing(Executable::toString))
                .orElseThrow(() -> new NoSuchMethodException(type.getSimpleName() + "." + name));
        Object[] decoded = new Object[arguments.size()];
        for (int i = 0; i < decoded.length; i++) {
            decoded[i] = values.decode(arguments.get(i), best.getParameterTypes()[i]);
        }
        best.setAccessible(true);
        return best instanceof Method ? ((Method) best).invoke(target, decoded) : ((Constructor<?>) best).newInstance(decoded);
    }

    private int cost(Executable candidate, JsonNode arguments) {
        if (candidate.getParameterCount() != arguments.size()) {
            return Values.UNFIT;
        }
        int total = 0;
        for (int i = 0; i < arguments.size(); i++) {
            total += values.cost(arguments.get(i), candidate.getParameterTypes()[i]);
        }
        return total;
    }
}
