"""Write the fuzzer's valid TensorFlow files. They are kept in the repository, so only this needs TensorFlow."""

from pathlib import Path

import tensorflow as tf

FOLDER = Path(__file__).parent / "tensorflow_files"


def layers(x, kernel):
    image = tf.nn.conv2d(tf.reshape(x, [-1, 2, 2, 1]), kernel, 1, "SAME")
    pooled = tf.nn.max_pool2d(tf.nn.relu(image), 2, 2, "VALID")[:, 0, 0]
    return tf.nn.softmax(tf.concat([pooled, tf.cast(tf.argmax(x, 1), tf.float32)[:, None]], 1))


def control(x):
    _, y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, y * 2), (0, x))
    return tf.cond(tf.reduce_sum(y) > 0, lambda: y, lambda: -y)


def write_graph(name, function):
    with tf.Graph().as_default() as graph:
        function(tf.compat.v1.placeholder(tf.float32, (None, 4), "x"))
    (FOLDER / name).write_bytes(graph.as_graph_def().SerializeToString())


class Model(tf.Module):
    def __init__(self):
        self.w = tf.Variable(tf.ones((4, 2)))
        self.steps = tf.Variable(3, trainable=False)

    @tf.function(input_signature=[tf.TensorSpec((None, 4))])
    def __call__(self, x):
        return {"y": x @ self.w, "steps": self.steps + 1}


if __name__ == "__main__":
    tf.saved_model.save(model := Model(), str(FOLDER / "saved_model"), model.__call__)
    (FOLDER / "saved_model" / "fingerprint.pb").unlink()
    write_graph("layers.pb", lambda x: layers(x, tf.constant(0.5, shape=(2, 2, 1, 3))))
    write_graph("functions.pb", control)
    tf.compat.v1.disable_control_flow_v2()
    write_graph("frames.pb", control)
