// Samples one participant's trials: their pairs, conditions and order.
"use strict";

function shuffleItems(items) {
  const copy = [...items];
  for (let index = copy.length - 1; index > 0; index--) {
    const swapIndex = Math.floor(Math.random() * (index + 1));
    [copy[index], copy[swapIndex]] = [copy[swapIndex], copy[index]];
  }
  return copy;
}

// Exposures, transforms and their combinations are as balanced as `trialCount` allows.
function planTrials(study, trialCount) {
  const transforms = shuffleItems(study.transforms);
  const exposures = shuffleItems(["flash", "unlimited"]);
  const pairs = shuffleItems(study.pairs).slice(0, trialCount);
  const trials = shuffleItems(
    pairs.map((pair, index) => ({
      pair: pair.id,
      image: pair.views.original.image,
      exposure: exposures[(index + Math.floor(index / transforms.length)) % 2],
      transform: transforms[index % transforms.length],
    })),
  );

  // Unlimited viewing would prime a later flash of the same image, so its flash trials come first.
  const queue = [...trials].sort((a, b) => (b.exposure === "flash") - (a.exposure === "flash"));
  return trials.map(({ image }) => {
    const [{ pair, exposure, transform }] = queue.splice(queue.findIndex((trial) => trial.image === image), 1);
    return { pair, exposure, transform };
  });
}
