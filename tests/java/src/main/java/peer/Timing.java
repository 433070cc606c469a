package peer;

import java.util.Map;
import org.nd4j.autodiff.samediff.SameDiff;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;

/** Loops that run inside the JVM, so that the bridge's own cost is not timed. Each gives seconds for one call. */
public final class Timing {
    private Timing() {}

    public static double inference(SameDiff sd, Map<String, INDArray> feeds, String output, int calls) {
        return timed(() -> sd.output(feeds, output), calls);
    }

    public static double training(SameDiff sd, INDArray features, INDArray labels, int calls) {
        return timed(() -> sd.fit(new DataSet(features.dup(), labels.dup())), calls);
    }

    private static double timed(Runnable call, int calls) {
        long start = System.nanoTime();
        for (int i = 0; i < calls; i++) {
            call.run();
        }
        return (System.nanoTime() - start) / 1e9 / calls;
    }
}
