package peer;

import java.util.Map;
import org.nd4j.autodiff.samediff.SameDiff;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;

/** The benchmark's loops, with their data kept in the JVM, so that the bridge carries next to nothing. */
public final class Loops {
    private final SameDiff sd;
    private final INDArray features;
    private final INDArray labels;

    public Loops(SameDiff sd, INDArray features, INDArray labels) {
        this.sd = sd;
        this.features = features;
        this.labels = labels;
        features.setCloseable(false);
        labels.setCloseable(false);
    }

    public void infer(int calls) {
        for (int i = 0; i < calls; i++) {
            sd.output(Map.of("x", features), "out");
        }
    }

    public void train(int steps) {
        for (int i = 0; i < steps; i++) {
            sd.fit(new DataSet(features, labels));
        }
    }
}
