from reviews import train

import fedsim


class OwnLoop(fedsim.ModuleClient):
    def fit(self, module, loader):
        return train(module, loader, epochs=1)
