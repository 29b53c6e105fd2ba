"""Reading rows, splitting them, partitioning them among clients, and preprocessing them for a model."""

from fedsim.common.registry import Entry

REGISTRY = {
    "iid": Entry("fedsim.data.partitioners:iid", "Assigns rows to clients at random"),
    "dirichlet": Entry("fedsim.data.partitioners:dirichlet", "Label skew; a smaller alpha gives more skew"),
    "balanced-dirichlet": Entry(
        "fedsim.data.partitioners:balanced_dirichlet", "NIID-Bench's Dirichlet label skew, with more even client sizes"
    ),
    "labels": Entry("fedsim.data.partitioners:few_labels", "A fixed number of labels for each client"),
    "shards": Entry("fedsim.data.partitioners:shards", "A few shards of label-sorted rows for each client"),
    "site": Entry("fedsim.data.partitioners:Sites", "A client for each value of a column, or for each file"),
}

NAMED_SETS = {
    "digits": Entry("fedsim.data.named:DIGITS", "1,797 handwritten digits, 8 x 8; comes with scikit-learn"),
    "wine": Entry("fedsim.data.named:WINE", "178 wines, 13 measurements, 3 cultivars; comes with scikit-learn"),
    "diabetes": Entry("fedsim.data.named:DIABETES", "442 patients, a regression; comes with scikit-learn"),
    "tickets": Entry("fedsim.data.named:TICKETS", "1,024 made-up support tickets from 8 offices; needs no download"),
    "mnist": Entry("fedsim.data.named:MNIST", "70,000 handwritten digits, 28 x 28"),
    "fashion_mnist": Entry("fedsim.data.named:FASHION_MNIST", "70,000 pictures of clothes, 28 x 28"),
    "femnist": Entry("fedsim.data.named:FEMNIST", "Handwritten digits and letters, a client for each of 3,400 writers"),
    "cifar10": Entry("fedsim.data.named:CIFAR10", "60,000 colour photographs of 10 classes, 32 x 32"),
    "cifar100": Entry("fedsim.data.named:CIFAR100", "60,000 colour photographs of 100 classes, 32 x 32"),
    "adult": Entry("fedsim.data.named:ADULT", "48,842 census records; income above or below $50,000"),
    "sst2": Entry("fedsim.data.named:SST2", "Phrases from film reviews, positive or negative"),
    "ag_news": Entry("fedsim.data.named:AG_NEWS", "News items on 4 topics"),
    "trec": Entry("fedsim.data.named:TREC", "Questions of 6 kinds"),
}
