"""Holds the sentences that the transcription suite has spoken. A language model wrote them for this purpose."""

SENTENCES = """\
The ferry was delayed by fog, so the passengers drank tea and watched the gulls on the railing.
My grandmother kept her recipes in a biscuit tin, and nobody else could read her handwriting.
Please turn off the lights in the corridor before you leave, and lock the side door behind you.
The surgeon said that the operation had gone well, but that he must rest for another fortnight.
A family of foxes has moved under our shed, and the cubs come out to play at dusk.
We compared three offers for the new roof, and the cheapest one did not include the gutters.
The orchestra tuned their instruments while the conductor searched the wings for his missing glasses.
Copper conducts heat far better than steel, which is why good saucepans often have it in their base.
After the storm, the beach was covered with seaweed, broken shells and pieces of a wooden boat.
She has applied for a job at the library, although she would rather work outdoors with animals.
The train to Edinburgh leaves from the far platform, and the dining car is near the front.
If you knead the dough for too long, the loaf will be tough and the crust will crack.
Astronomers believe that the comet will pass close enough to be seen without a telescope next spring.
He forgot his password again, and spent the whole morning waiting for someone to answer the phone.
The children built a dam across the stream, using nothing but mud, pebbles and fallen branches.
Our landlord has promised to replace the boiler before winter, but he said the same thing last year.
The jury listened carefully as the witness described the van that had been parked outside the bakery.
Honey never spoils if it is sealed, because it holds too little water for anything to grow.
I would like a table by the window, and could you tell me whether the soup contains cream?
The lighthouse keeper wrote down the direction of the wind every hour, even when he was ill.
Most of the traffic now takes the tunnel, so the mountain road is left to cyclists and goats.
The professor wiped the blackboard, apologized for the mistake, and began the proof from the start.
They planted a row of poplars along the ditch to shelter the orchard from the northern wind.
Your parcel could not be delivered today, and it will be kept at the depot until Thursday.
The goalkeeper dived the wrong way, but the ball struck the post and rolled harmlessly along the line.
Glaciers move so slowly that you cannot see it, yet they have carved the deepest valleys in Europe.
A tailor measured my shoulders, muttered something to his apprentice, and disappeared behind a velvet curtain.
The battery lasts for about a week, unless you leave the screen at its highest brightness.
When the volcano erupted, ash fell on towns so distant that nobody there had heard the explosion.
Her first novel was rejected by eleven publishers before a small firm in Dublin took a chance.
The mechanic tightened the chain, pumped up both wheels, and refused to take any money for it.
Owls can turn their heads almost all the way round, because their eyes are fixed in their sockets.
We ran out of paint halfway up the stairs, and the shop had stopped selling that shade.
The treaty was signed in a railway carriage, and neither side was pleased with its terms.
Take the second turning after the church, then follow the canal until you reach an iron gate.
The nurse checked his pulse, adjusted the pillow, and asked whether he could manage a little breakfast.
Prices rose faster than wages for the third year running, and the unions called for a strike.
An octopus can squeeze through any gap that is larger than its beak, which makes it hard to keep.
The actors had only just learned their lines when the director decided to cut the entire second act.
Someone has left a green umbrella in the waiting room, and it can be collected from reception.
The miners were trapped for nine days, and survived on water that dripped from the rock above.
Before you sign the contract, ask a lawyer to explain the clause about repairs and insurance.
Wild garlic grows thickly in these woods, and in April you can smell it from the road.
The pilot announced that we would be landing early, and that it was snowing heavily in Toronto.
My brother collects old radios, and he insists that each of them has a voice of its own.
The carpenter ran his thumb along the edge of the plank and reached for a finer chisel.
Whales sing to each other across whole oceans, although the noise of ships now drowns much of it.
The meeting has been moved to the smaller room upstairs, since the projector downstairs is broken again.
She stirred the sauce with one hand and held the baby with the other, humming all the while.
The castle was never attacked, but its walls were slowly carried away by farmers who needed stone.
Remember to water the tomatoes in the evening, and pinch out the side shoots once a week.
The detective noticed that the clock had stopped, and that there was fresh mud on the carpet.
Deserts become bitterly cold at night, because there are no clouds to hold in the warmth.
He sold his motorcycle to pay for the wedding, and he has mentioned it every day since.
The software update fixed the printer, but now the keyboard types every letter twice for no reason.
A crowd gathered on the pier to watch the divers bring up the bell of the sunken ship.
The shepherd whistled once, and the dog swept round the flock and brought it down the hill.
Vaccines teach the body to recognize a virus before it has the chance to do any harm.
I have looked in every drawer and under every cushion, and I still cannot find the tickets.
The potter pressed her thumbs into the spinning clay, and a shallow bowl rose between her hands.
Because the election was so close, the votes had to be counted again in front of both candidates.
The hotel was clean and quiet, though the mattress was thin and the shower was barely warm.
Swallows return to the same barn each summer, after flying all the way from southern Africa.
The accountant found that a single misplaced comma had hidden the loss for more than a decade.
We pitched the tent in the dark, and woke to find ourselves in the middle of a golf course.
The teacher asked each pupil to bring a leaf, and to find out which tree it came from.
Lightning struck the steeple during the night, but the rain put out the fire before it spread.
Could you speak a little more slowly, because the line is bad and I am writing this down?
The blacksmith heated the horseshoe until it glowed, then hammered it into shape on the anvil.
Scientists drilled deep into the ice to study bubbles of air that were trapped long ago.
The market opens at dawn, and the best fish is usually gone before the tourists arrive.
My neighbor plays the trumpet badly, but he is so cheerful that nobody has the heart to tell him.
The sculpture was too tall for the gallery, so they removed the skylight and lowered it by crane.
A spider rebuilds its web almost every day, and eats the old silk so that nothing is wasted.
The captain ordered the crew to shorten sail, for the barometer had been falling since noon.
You should stretch gently after running, and drink something even if you do not feel thirsty.
The archive holds thousands of photographs of the docks, most of them taken by one retired policeman.
She translated the poem three times, and each version seemed to lose something that the others kept.
The dentist told me that the tooth could be saved, provided that I came back on Monday.
Beavers change a landscape more than any other animal, turning narrow brooks into chains of quiet ponds.
The factory once made buttons for the whole country, and now it has been divided into apartments.
He shuffled the cards, dealt them face down, and asked us all to put our watches on the table.
The new timetable means that the last bus leaves just before the evening performance has ended.
Salt lowers the temperature at which water freezes, and that is why it is spread on icy roads.
The twins dressed alike until they were twelve, when one of them cut off all her hair.
Our guide pointed to some scratches on the bark, and whispered that a bear had passed that way.
The editor crossed out the opening paragraph and wrote a single question mark in the margin.
Rice is planted in flooded fields, partly because the water keeps the weeds from taking over.
I was halfway to the airport when I realized that my passport was still in the photocopier.
The choir rehearses in the school gymnasium, where every note echoes for several seconds after it ends.
Thieves broke into the warehouse on Sunday, but they took only a ladder and a box of candles.
The moon has no atmosphere, so the footprints of the astronauts may last for millions of years.
She mended the torn sleeve so neatly that even its owner could not find the place afterwards.
The council wants to close the square to cars, and the shopkeepers have started a petition against it.
A good violin improves with age, but only if somebody takes it out of its case and plays it.
The climbers turned back within sight of the summit, because the snow had begun to soften.
Add the onions to the hot butter, lower the flame, and leave them until they are soft and golden.
The postman knows every dog on his round by name, and carries a biscuit for each of them.
Nobody expected the youngest player to win the tournament, least of all her own astonished parents.
At midnight the power came back, and every lamp and television in the street woke up at once.
""".splitlines()
