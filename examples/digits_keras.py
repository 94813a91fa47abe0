"""Train a small classifier on scikit-learn's digits with Keras, and the monitor."""

import keras
from sklearn.datasets import load_digits

from utilcallbacks.keras import GPUMonitor


def main() -> None:
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(128, activation="relu"),
            keras.layers.Dense(10),
        ]
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile("adam", loss, metrics=["accuracy"])

    history = model.fit(
        (images / 16).astype("float32"),
        labels,
        batch_size=16,
        epochs=3,
        validation_split=0.2,
        callbacks=[GPUMonitor()],
        verbose=0,
    )
    print(f"validation accuracy: {history.history['val_accuracy'][-1]:.1%}")


if __name__ == "__main__":
    main()
