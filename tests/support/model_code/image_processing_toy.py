from transformers import ViTImageProcessorPil


class NegativeImageProcessor(ViTImageProcessorPil):
    def normalize(self, *arguments, **settings):
        return -super().normalize(*arguments, **settings)
