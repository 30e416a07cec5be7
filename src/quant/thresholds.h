#pragma once

// The levels at which the quantizer acts. Each SQNR is that of an output against its own variation.

namespace octile {

/// No decision changes above this, so no layer is worth any speed, not even that of one Mul.
constexpr double kAmpleDb = 35;
/// What float layers aim at, once some are needed. It leaves room for samples that are harder than the few judged.
constexpr double kAimDb = 28;
/// 16-bit activations stop spreading once all the others together would gain no more than this.
constexpr double kNearlyAllDb = 1;
/// Under this, classes and boxes that were close start to change, and a little speed is worth giving up.
constexpr double kGoodDb = 25;
/// Under this a detector loses or gains one box in ten, so the user is warned, and even an error that is spread over
/// all layers is worth some speed.
constexpr double kDoubtfulDb = 22;
/// Under this one layer's error may hide all that a refinement gains.
constexpr double kPoorDb = 20;
/// Under this an output is mostly of no use. For one slice of it, this is the level of a warning.
constexpr double kCollapsedDb = 10;
/// A slice with half as much noise as signal, such as a score beside far larger coordinates.
constexpr double kCollapsedSliceDb = 3;
/// Of the Softmax of class scores: about a third of the decisions have changed by then.
constexpr double kCollapsedChancesDb = 6;
/// A repair that only just clears those three on some samples would miss them on every second other set.
constexpr double kRepairMarginDb = 3;
/// Scores of many classes count as this much better while their Softmax is above kDoubtfulDb: most are far from the
/// top, where they vary little and decide nothing.
constexpr double kClassCreditDb = 5;
constexpr int kManyClasses = 10;

/// A class of this probability is no near tie, so rounding alone does not change it.
constexpr float kClearProbability = 0.8F;
/// The shares of the clear classes, and of the sure boxes, that may change without a warning.
constexpr double kToleratedClearChanges = 0.001;
constexpr double kToleratedBoxChanges = 0.02;
/// Few boxes lie near any one threshold, so a few samples may lose none by luck. Where scores move by more than this,
/// some move by a tenth, and are lost at the threshold that the user picks.
constexpr double kToleratedScoreDrift = 0.025;

/// A decoder's KL divergence from the float one. At the first, about one top token in seven is another; at the second,
/// half of them are.
constexpr double kDoubtfulDivergence = 0.05;
constexpr double kCollapsedDivergence = 1;

/// The shares of the multiply-adds that may go to float unasked: for an output under kGoodDb, for one under
/// kDoubtfulDb, and for a node that causes most of the error.
constexpr double kFloatShare = 0.12;
constexpr double kPoorFloatShare = 0.18;
constexpr double kDominantFloatShare = 0.9;
/// Reading and writing one value takes about as long as so many multiply-adds in INT8.
constexpr double kMultiplyAddsPerValue = 200;
/// Where INT8 products take under half of the time, leaving them costs so little that an output under kAimDb is worth
/// it.
constexpr double kCheapDiscount = 2;
/// The share that the 8-bit weights of all layers with 16-bit activations may add to the error.
constexpr double kToleratedWeightsShare = 0.12;
/// A layer with more of its harm left on a grid for each token gains more from 16 bits, which cost a GPU little more.
constexpr double kMostHarmOnTokenGrids = 0.25;
/// The part of its multiply-adds that such a layer spends of the shares above.
constexpr double kCostOfTokenGrids = 0.5;

}  // namespace octile
